"""Quantizing a trained model."""
