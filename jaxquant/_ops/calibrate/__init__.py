"""The operations that choose scales and zero points from data."""
