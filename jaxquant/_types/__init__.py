"""Formats, schemes, parameters and the quantized array: data, with no arithmetic."""
