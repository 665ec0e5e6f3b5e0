"""Applies a scheme that is written for an (out, in) matrix to a weight with any axes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._interpret.labels import Labels
from jaxquant._ops.moves.sides import with_sides
from jaxquant._ptq.nonfinite import with_nonfinite
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, as_scheme, named_axes, with_axes

FALLBACK = Scheme("int8", axis=-2)
_FEWEST_INPUTS, _SHORTEST_BLOCK = 16, 8


class Roles(NamedTuple):
    """A weight's axes, as those of a stack of (out, in) matrices."""

    stack: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    is_multiplied: bool
    is_table: bool  # Rows of it are looked up.

    @property
    def order(self) -> tuple[int, ...]:
        return *self.stack, *self.outputs, *self.inputs

    def as_matrices(self, shape: Shape) -> Shape:
        sides = (math.prod(shape[axis] for axis in side) for side in (self.outputs, self.inputs))
        return *(shape[axis] for axis in self.stack), *sides


def numbered(weights: Mapping[int, Any], roles: Mapping[int, Roles]) -> dict[int, Labels]:
    """Labels that count through the matrices of all the weights in `roles`, in their order."""

    def counting(key: int, axes: tuple[int, ...], first: int) -> Any:
        shape = tuple(n if axis in axes else 1 for axis, n in enumerate(weights[key].shape))
        numbers = np.arange(first, first + math.prod(shape), dtype=np.int32)
        return from_matrices(numbers, shape, roles[key])

    labels, count = {}, 0
    for key, own in roles.items():
        labels[key] = Labels(counting(key, own.stack, count), counting(key, own.inputs, 0))
        count += labels[key].matrix.size
    return labels


def scheme_for(roles: Roles, given: Any, is_default: bool) -> Scheme:
    """A tied embedding multiplies the outliers of the last layer, which magnify its errors.

    So it gets blocks, and 8 bits unless a `Scheme` or a rule of its own asks for fewer.
    """
    is_tied = roles.is_table and roles.is_multiplied
    if is_tied and is_default and not isinstance(given, Scheme):
        given = "int8" if as_scheme(given)._code_format.bits < 8 else given
    return weight_scheme(given, in_blocks=is_tied)


@partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def quantize_weight(
    x: jax.Array,
    roles: Roles,
    scheme: Scheme,
    method: str = "minmax",
    percentile: float = 99.99,
    keeps_nonfinite: bool = False,
) -> QArray:
    """It has the shape of `x`, but is stored as (stack, out, in), which kernels read fastest."""
    scheme = dataclasses.replace(scheme, batch_dims=len(roles.stack))
    q = calibrate_and_quantize(matrices := as_matrices(x, roles), scheme, method, percentile)
    return from_matrices(with_nonfinite(matrices, q) if keeps_nonfinite else q, x.shape, roles)


def as_matrices(x: Any, roles: Roles) -> Any:
    return x.transpose(roles.order).reshape(roles.as_matrices(x.shape))


def from_matrices(matrices: Any, shape: Shape, roles: Roles) -> Any:
    stored = matrices.reshape([shape[axis] for axis in roles.order])
    if isinstance(stored, QArray):
        stored = with_sides(stored, len(roles.stack), len(roles.outputs))
    return stored.transpose(np.argsort(roles.order).tolist())


def suitable(scheme: Scheme, x: Any, roles: Roles) -> Iterator[Scheme]:
    """Those that suit the weight, of `scheme`, its format in ever shorter blocks, and int8.

    Blocks must stay whole in the weight's own shape, and narrow codes must save bytes.
    """
    groups, is_narrow = named_axes(scheme, 2), scheme._code_format.bits < 8
    block = groups.get(-1, 1)
    if roles.as_matrices(x.shape)[-1] >= min(block, _FEWEST_INPUTS):
        if _fits(x, roles, scheme, template(x, roles, FALLBACK).nbytes if is_narrow else math.inf):
            yield scheme
        while block % 2 == 0 and (block := block // 2) >= _SHORTEST_BLOCK:
            shorter = with_axes(scheme, groups | {-1: block})
            if _fits(x, roles, shorter, x.size - 1 if is_narrow else math.inf):
                yield shorter
    yield FALLBACK


def _fits(x: Any, roles: Roles, scheme: Scheme, most_bytes: float) -> bool:
    try:
        return template(x, roles, scheme).nbytes <= most_bytes
    except DeclinedError:
        return False


def template(x: Any, roles: Roles, scheme: Scheme) -> QArray:
    """What `quantize_weight` gives, with shapes for leaves."""
    return quantize_weight.eval_shape(x, roles, scheme)
