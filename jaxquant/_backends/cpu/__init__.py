"""Plans as calls to the compiled kernels."""
