"""What a product's `precision` allows."""

from typing import Any

import numpy as np
from jax import lax


def allows_bfloat16(precision: Any, inputs: np.dtype) -> bool:
    """Whether the weights may be rounded to bfloat16, as a float model's would be."""
    both = precision if isinstance(precision, tuple) else (precision,)
    lowest = "default", "bfloat16", "fastest", lax.Precision.DEFAULT
    return inputs.name == "bfloat16" and all(each in lowest for each in both)
