"""Attention over keys and values that may be quantized."""
