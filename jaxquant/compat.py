"""The quantizers of other libraries that fit no `Scheme`, bit for bit."""

from jaxquant._ops.convert.compat import bolt_dequantize, dequantize_minmax, quantize_minmax

__all__ = ["bolt_dequantize", "dequantize_minmax", "quantize_minmax"]
