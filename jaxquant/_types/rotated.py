"""Old names."""

from jaxquant._types.qarray import with_rotation
from jaxquant._types.transformed import kind

__all__ = ["RotatedQArray", "with_rotation"]

RotatedQArray = kind(
    "RotatedQArray",
    lambda q: q._input.rotated,
    "input_low input_high smoothing",
    "activations block",
)
