"""Applies a scheme that is written for an (out, in) matrix to a weight with any axes."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxquant._ptq.roles import Roles
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, as_scheme, named_axes, with_axes

FALLBACK = Scheme("int8", axis=-2)
_BLOCKS: dict[str, Any] = {"block_size": 32, "scale_dtype": "float16"}


def for_matrices(given: Any, *, is_tied: bool = False) -> Scheme:
    """The scheme with its axes counted from the right. A bare format gets groups that suit it."""
    scheme = as_scheme(given)
    if scheme.batch_dims:
        raise ValueError(
            f"`weights` is written for one (out, in) matrix, and stacks of them are found by "
            f"their use, so leave `batch_dims` out of {scheme}."
        )
    if not isinstance(given, Scheme) and not named_axes(scheme, 2):
        # A tied embedding meets the outliers of the last layer, which magnify its errors.
        in_blocks = is_tied or scheme._code_format.bits < 8
        scheme = dataclasses.replace(scheme, **(_BLOCKS if in_blocks else {"axis": -2}))
    try:
        return with_axes(scheme, named_axes(scheme, 2))
    except ValueError as error:
        raise ValueError(f"`weights` is written for an (out, in) matrix. {error}") from None


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def quantize_weight(
    x: jax.Array, roles: Roles, scheme: Scheme, method: str = "minmax", percentile: float = 99.99
) -> QArray:
    """It has the shape of `x`, but is stored as (stack, out, in), which kernels read fastest."""
    stored = x.transpose(roles.order)
    matrices = stored.reshape(roles.as_matrices(x.shape))
    scheme = dataclasses.replace(scheme, batch_dims=len(roles.stack))
    q = calibrate_and_quantize(matrices, scheme, method, percentile)
    return q.reshape(stored.shape).transpose(np.argsort(roles.order).tolist())


def suits(scheme: Scheme, x: Any, roles: Roles) -> bool:
    """Whether it fills a block, keeps its blocks whole, and saves bytes if its codes are narrow."""
    if roles.as_matrices(x.shape)[-1] < named_axes(scheme, 2).get(-1, 1):
        return False
    try:
        size = outline(x, roles, scheme).nbytes
    except ValueError:
        return False
    return scheme._code_format.bits >= 8 or size <= outline(x, roles, FALLBACK).nbytes


def outline(x: Any, roles: Roles, scheme: Scheme) -> QArray:
    """What `quantize_weight` gives, with shapes for leaves."""
    return quantize_weight.eval_shape(x, roles, scheme)
