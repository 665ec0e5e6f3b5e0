"""Float arithmetic done on the bits, which no compiler rewrites."""
