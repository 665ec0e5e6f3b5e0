"""The numerical contract in plain NumPy. It imports nothing from jaxquant.

A `scheme` here is anything with the fields of `jaxquant.Scheme`. Codes are int64: values for an
integer format, bit patterns for a float format or a trellis, and indices for a codebook.
"""

from reference.calibration import Params, calibrate, params_for_range, percentile_range
from reference.casts import cast, dtype_of, overflow_modes
from reference.formats import FLOATS, NF4, TRELLISES, Float, Int, Table, format_of
from reference.groups import group_shape, per_group, spread
from reference.integers import fixed_point_multiplier, pack, requantize
from reference.quantization import dequantize, fake_quantize, fma, quantize, stored_scale
from reference.rounding import DETERMINISTIC, ROUNDINGS, round_to_integer

__all__ = [
    "DETERMINISTIC",
    "FLOATS",
    "NF4",
    "ROUNDINGS",
    "TRELLISES",
    "Float",
    "Int",
    "Params",
    "Table",
    "calibrate",
    "cast",
    "dequantize",
    "dtype_of",
    "fake_quantize",
    "fixed_point_multiplier",
    "fma",
    "format_of",
    "group_shape",
    "overflow_modes",
    "pack",
    "params_for_range",
    "per_group",
    "percentile_range",
    "quantize",
    "requantize",
    "round_to_integer",
    "spread",
    "stored_scale",
]
