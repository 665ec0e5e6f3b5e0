"""The methods and operators of `QArray`. They need the operations, so it gets them from here."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.dtypes import as_dtype
from jaxquant._ops.moves.codes import from_codes, from_packed, unpacked_codes
from jaxquant._ops.moves.index import indexed, permuted, take
from jaxquant._ops.moves.reshape import check_shape, reshape
from jaxquant._ops.moves.transpose import transpose
from jaxquant._ops.moves.update import At
from jaxquant._ops.products.matmul import matmul
from jaxquant._types.extend import extends
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.params import QParams, map_params
from jaxquant._types.qarray import QArray, stored_params


@extends(QArray)
class _Methods(QArray):
    from_codes = staticmethod(from_codes)
    from_packed = staticmethod(from_packed)

    @property
    def codes(self) -> jax.Array:
        """The unpacked codes: in the format's dtype from 8 bits up, and otherwise as integers."""
        return unpacked_codes(self)

    @property
    def params(self) -> QParams:
        """The parameters, with their axes in the order of `codes`."""
        if not self._layout.order:
            return stored_params(self)
        return map_params(lambda p: p.transpose(self._permutation), stored_params(self))

    @property
    def T(self) -> QArray:  # noqa: N802
        """The array with its axes reversed. The leaves are shared, not copied."""
        return self.transpose()

    @property
    def mT(self) -> QArray:  # noqa: N802
        """The array with its last two axes swapped. The leaves are shared, not copied."""
        if self.ndim < 2:
            raise ValueError(f"`mT` needs two axes, but the QArray has shape {self.shape}.")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    @property
    def at(self) -> At:
        """`q.at[index].set(x)` quantizes `x` into a place that holds whole groups.

        Under `jit`, with `q` donated, that happens in place.

        Example:
          >>> cache = jq.quantize(jnp.zeros((3, 4)), jq.Scheme("int8", axis=0))
          >>> jq.dequantize(cache.at[1].set([0.0, 2.0, 4.0, 254.0]))[1].tolist()
          [0.0, 2.0, 4.0, 254.0]
        """
        return At(self)

    def transpose(self, *axes: Any) -> QArray:
        """Reorders the axes.

        Args:
          *axes: The new order, one by one or in a sequence. The default reverses them.

        Returns:
          A `QArray` that shares this one's leaves.

        Example:
          >>> jq.quantize(jnp.ones((2, 3, 4)), jq.Scheme("int8", axis=0)).transpose(1, 0, 2)
          QArray(float32[3,2,4], Scheme('int8', axis=1), 32 bytes)
        """
        is_default = not axes or (len(axes) == 1 and axes[0] is None)
        return transpose(self, range(self.ndim)[::-1] if is_default else _as_sequence(axes))

    def reshape(self, *shape: Any) -> QArray:
        """Gives the values another shape, if each group then lies along one axis or covers some.

        Args:
          *shape: The lengths, one by one or in a sequence. One may be -1.

        Returns:
          A `QArray`. Where axes are joined, a scale that served several indices is repeated.

        Example:
          >>> jq.quantize(jnp.ones((2, 64)), "mxfp4").reshape(2, -1, 32)
          QArray(float32[2,2,32], Scheme('mxfp4'), 68 bytes)
        """
        return reshape(self, check_shape(_as_sequence(shape), self.shape))

    def astype(self, dtype: DTypeLike) -> QArray:
        """Changes the float type that the array stands for.

        Args:
          dtype: float32, float16, bfloat16 or float64.

        Returns:
          A `QArray` that shares this one's leaves. Nothing is rounded until it is dequantized.

        Example:
          >>> jq.dequantize(jq.quantize([1.0], "int8").astype("bfloat16")).dtype.name
          'bfloat16'
        """
        layout = self._layout._replace(dtype=as_dtype("dtype", dtype, FLOAT_NAMES))
        return dataclasses.replace(self, _layout=layout)

    def take(self, indices: ArrayLike, axis: int | None = None) -> QArray:
        """Gathers along an axis, as `jnp.take` does.

        Args:
          indices: Integers. Out of range, they are clamped in a JAX array and otherwise refused.
          axis: The default is the flattened array.

        Returns:
          A `QArray` of those codes and their parameters.

        Example:
          >>> jq.quantize(jnp.ones((4, 64)), "nf4").take([3, 0], axis=0).shape
          (2, 64)
        """
        return take(self, indices, axis)

    def permuted(self, positions: ArrayLike) -> QArray:
        """Reorders the columns without moving a code. A product permutes its input instead.

        Args:
          positions: A permutation of the last axis.

        Returns:
          The values of `take(positions, axis=-1)`. Its `.unpermuted` is this array, and its
          `.sources` the inverse permutation. It can be transposed, and cut along other axes.

        Example:
          >>> jq.dequantize(jq.quantize([1, 2, 3], "int4", 1.0).permuted([2, 0, 1])).tolist()
          [3.0, 1.0, 2.0]
        """
        return permuted(self, positions)

    def __getitem__(self, index: Any) -> QArray:
        """Takes integers, slices of whole bytes, and an array of indices for one axis."""
        return indexed(self, index)

    def __matmul__(self, other: ArrayLike | QArray) -> jax.Array:
        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return matmul(other, self)


def _as_sequence(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's methods take integers one by one, or in one sequence."""
    return tuple(arguments[0]) if len(arguments) == 1 and np.ndim(arguments[0]) else arguments
