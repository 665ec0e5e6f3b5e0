"""Speed beside other implementations. Run `python -m benchmarks` in the repository root."""
