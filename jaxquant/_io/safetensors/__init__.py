"""Quantized models in safetensors files, where a config says what the tensors mean."""
