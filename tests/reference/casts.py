"""`cast`."""

import ml_dtypes
import numpy as np

from reference.formats import Float, Int, format_of


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def overflow_modes(name):
    """The legal modes for a target, the default first."""
    format = None if name == "bool" else format_of(name)
    if isinstance(format, Int):
        return ("saturate", "wrap")
    if format is None or format.specials == "none":
        return ("saturate",)
    return ("saturate", "nonfinite") if format.bits <= 8 else ("nonfinite", "saturate")


@np.errstate(invalid="ignore")
def exact(x, wide=np.float64):
    """The values of `x` in a type that holds them all. 64-bit integers need a long double."""
    x = np.asarray(x)
    if x.dtype == bool:
        return (x.view(np.uint8) != 0).astype(wide)
    return x.astype(np.longdouble if x.dtype in (np.int64, np.uint64) else wide)


def cast(x, name, rounding=None, overflow=None, random=None):
    v = exact(x, np.longdouble if name.endswith("int64") else np.float64)
    if name == "bool":
        return v != 0
    format, dtype = format_of(name), dtype_of(name)
    rounding = rounding or ("nearest_even" if isinstance(format, Float) else "toward_zero")
    codes = format.encode(v, rounding, overflow or overflow_modes(name)[0], random)
    if isinstance(format, Float):
        return codes.astype(f"u{dtype.itemsize}").view(dtype)
    return codes.astype(np.int64 if format.signed else np.uint64).astype(dtype)
