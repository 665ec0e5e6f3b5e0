"""Lets pickles find the public classes and functions in the modules where 0.1.0 defined them."""

import sys

_OPERATIONS = (
    *("calibrate", "cast", "dequantize", "fake_quantize", "matmul"),
    *("quantize", "quantize_gradient", "requantize", "running_range"),
)

for _module in "_sharding", "_trees", "_ops", *(f"_ops.{name}" for name in _OPERATIONS):
    sys.modules[f"jaxquant.{_module}"] = sys.modules["jaxquant"]

# This one was a module, and is now a package.
for _name in "available_backends", "use_backend":
    setattr(sys.modules["jaxquant._backends"], _name, getattr(sys.modules["jaxquant"], _name))
