"""Rounding modes, and the keys of stochastic rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import AnyArray
from jaxquant._types.checks import check_choice
from jaxquant._types.formats import Codebook, Trellis
from jaxquant._types.scheme import CONVENTIONS, Scheme

ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "floor", "ceil", "to_odd", "stochastic")


def check_rounding(rounding: str | None, default: str, key: Any) -> tuple[str, Any]:
    """The mode, and the key if the mode uses one."""
    mode = default if rounding is None else check_choice("rounding", rounding, ROUNDINGS)
    if mode != "stochastic":
        return mode, None
    if key is None:
        raise ValueError("`rounding='stochastic'` needs a `key`, such as `jax.random.key(0)`.")
    return mode, check_key(key)


def check_key(key: Any) -> Any:
    if isinstance(key, AnyArray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.ndim == 1 and key.dtype == np.uint32:
            return key
        key = jax.typeof(key)
    raise TypeError(f"`key` must be one key, such as `jax.random.key(0)`, but is {key}.")


def check_scheme_rounding(scheme: Scheme, rounding: str | None, key: Any) -> tuple[str, Any]:
    if rounding is not None and isinstance(scheme._code_format, Codebook | Trellis):
        raise ValueError(
            f"`rounding` must be None for a codebook, which takes the nearest entry, or a trellis, "
            f"which takes the nearest path, but is {rounding!r}."
        )
    return check_rounding(rounding, CONVENTIONS[scheme.convention].rounding, key)
