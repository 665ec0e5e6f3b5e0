"""The rounding modes, as a choice between two neighbouring magnitudes."""

import numpy as np

DETERMINISTIC = ("nearest_even", "nearest_away", "toward_zero", "floor", "ceil", "to_odd")
ROUNDINGS = (*DETERMINISTIC, "stochastic")


def takes_larger(rounding, fraction, smaller_is_odd, negative, random):
    """Whether a magnitude that lies `fraction` of the way to its larger neighbour moves there."""
    match rounding:
        case "nearest_even":
            return (fraction > 0.5) | (fraction == 0.5) & smaller_is_odd
        case "nearest_away":
            return fraction >= 0.5
        case "toward_zero":
            return np.zeros_like(negative)
        case "floor":
            return (fraction > 0) & negative
        case "ceil":
            return (fraction > 0) & ~negative
        case "to_odd":
            return (fraction > 0) & ~smaller_is_odd
        case "stochastic":
            return np.floor(fraction * 2**32) + random >= 2**32
    raise ValueError(rounding)


@np.errstate(invalid="ignore")
def round_to_integer(v, rounding, random=None):
    """`v` is float64 or wider, and so is the result. ±inf and NaN pass through."""
    fraction, smaller = np.modf(np.abs(v))
    odd = np.floor(smaller / 2) != smaller / 2
    return np.copysign(smaller + takes_larger(rounding, fraction, odd, v < 0, random), v)
