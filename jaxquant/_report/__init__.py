"""`analyze`, `compare` and `explain`, with their tables and plots."""
