"""Quantizers that are trained with a model: their scales, their codebooks or their rounding."""
