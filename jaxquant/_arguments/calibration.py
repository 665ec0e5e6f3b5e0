"""The choice of a calibration method."""

import numbers

from jaxquant._types.checks import check_choice
from jaxquant._types.suspect import warn

_DEFAULT_PERCENTILE = 99.99


def check_method(method: str, percentile: float, *others: str) -> tuple[str, float]:
    check_choice("method", method, ("minmax", "percentile", "mse", *others))
    if not isinstance(percentile, numbers.Real):
        raise TypeError(f"`percentile` must be a Python number, but is {percentile!r}.")
    if not 50 <= percentile <= 100:
        raise ValueError(f"`percentile` must lie in [50, 100], but is {percentile}.")
    warn_of_unused_percentile(method, percentile)
    return method, float(percentile)


def warn_of_unused_percentile(method: str, percentile: float) -> None:
    if method != "percentile" and percentile != _DEFAULT_PERCENTILE:
        warn(
            f"`percentile`={percentile} has no effect under `method`={method!r}. Pass "
            f"`method='percentile'` too."
        )
