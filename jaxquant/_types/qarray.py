"""`QArray`: codes, the parameters that give them values, and their layout."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._types.formats import data_dtype
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.layout import Layout
from jaxquant._types.misuse import check_rebuilt
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.scheme import SCALE_DTYPES, Scheme, SchemeLike, spelled, with_axes

if TYPE_CHECKING:
    from jaxquant._ops.moves.update import At


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A quantized array. `quantize`, `from_codes` and `from_packed` make one.

    It is a pytree whose leaves keep the array's rank, so it can be stacked, mapped and scanned
    over leading axes. It never turns into a float array by itself: use `dequantize` or `@`.
    Arithmetic on its leaves is not arithmetic on its values, so `lax.psum` refuses it.

    Attributes:
      data: The stored codes, always integers. Those under 8 bits are packed along the last axis.
        Like the other leaves, it keeps its stored order of axes under `transpose`.
      scale: The scales, in the scheme's `scale_dtype`. Under a `scale_scheme` they are a `QArray`.
      zero_point: The integer zero points, or None for 0. Under `offset=True`, the offsets, which
        are stored as the scales are.
      tensor_scale: A float32 factor on every scale, or None.

    >>> q = jq.quantize(jnp.ones((4, 64)), jq.Scheme("int4", block_size=32))
    >>> q
    QArray(float32[4,64], Scheme('int4', block_size=32), 160 bytes)
    >>> q.data.shape, q.scale.shape, q.T.shape
    ((4, 32), (4, 2), (64, 4))
    """

    data: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    tensor_scale: jax.Array | None
    _layout: Layout = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        check_rebuilt(self, sys._getframe(1).f_back)

    @staticmethod
    def from_codes(
        codes: ArrayLike,
        scheme: SchemeLike,
        scale: ArrayLike | QParams,
        zero_point: ArrayLike | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> QArray:
        """Builds a `QArray` from unpacked codes, as `.codes` gives them.

        Codes come in the format's own dtype or as integers: values for an integer format, bit
        patterns for a float format, indices for a codebook. Host codes out of range are refused.

        >>> jq.dequantize(jq.QArray.from_codes([-8, 7], "int4", 0.5)).tolist()
        [-4.0, 3.5]
        """
        from jaxquant._ops.moves.codes import from_codes

        return from_codes(codes, scheme, scale, zero_point, dtype)

    @staticmethod
    def from_packed(
        data: ArrayLike | bytes,
        shape: Shape,
        scheme: SchemeLike,
        scale: ArrayLike | QParams,
        zero_point: ArrayLike | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> QArray:
        """Builds a `QArray` of `shape` from stored codes, as `.data` holds them, or their bytes.

        >>> jq.QArray.from_packed(b"\\x78", (2,), "int4", 1.0).codes.tolist()
        [-8, 7]
        """
        from jaxquant._ops.moves.codes import from_packed

        return from_packed(data, shape, scheme, scale, zero_point, dtype)

    @property
    def codes(self) -> jax.Array:
        """The unpacked codes: in the format's dtype from 8 bits up, and otherwise as integers."""
        from jaxquant._ops.moves.codes import unpacked_codes

        return unpacked_codes(self)

    @property
    def params(self) -> QParams:
        """The parameters, with their axes in the order of `codes`."""
        params = stored_params(self)
        if not self._layout.order:
            return params
        order = self._permutation
        return QParams(*(p if p is None else p.transpose(order) for p in leaves_of(params)))

    @property
    def scheme(self) -> Scheme:
        """The scheme, with its axes counted from the right."""
        blocks = self._layout.blocks
        stored_axes = {
            axis: stored - self.ndim for axis, stored in enumerate(self._permutation, -self.ndim)
        }
        named = {axis: blocks[stored] for axis, stored in stored_axes.items() if stored in blocks}
        scheme = with_axes(self._layout.scheme, named)
        if isinstance(self.scale, QArray) and self.scale._layout.blocks.keys() == blocks.keys():
            scales = self.scale._layout.scheme
            # A move can leave the two levels with blocks that no scheme describes.
            has_blocks = isinstance(scheme.block_size, int) and isinstance(scales.block_size, int)
            if has_blocks and (scheme.offset or not scheme._calibrates_zero_point):
                return dataclasses.replace(
                    scheme, scale_scheme=dataclasses.replace(scales, axis=-1)
                )
        return scheme

    @property
    def shape(self) -> Shape:
        stored = self._layout.stored_shape(self.data.shape)
        return tuple(stored[axis] for axis in self._permutation)

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The float type that the array stands for."""
        return self._layout.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and all parameters take."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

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

        >>> cache = jq.quantize(jnp.zeros((3, 4)), jq.Scheme("int8", axis=0))
        >>> jq.dequantize(cache.at[1].set([0.0, 2.0, 4.0, 254.0]))[1].tolist()
        [0.0, 2.0, 4.0, 254.0]
        """
        from jaxquant._ops.moves.update import At

        return At(self)

    @property
    def _own_axes(self) -> int:
        """How many of the leaves' last axes cannot be mapped."""
        layout = self._layout
        cut = [-axis for axis, block in layout.blocks.items() if block > 1]
        return max(len(layout.order), int(layout.packs_last_axis), *cut)

    @property
    def _permutation(self) -> tuple[int, ...]:
        return self._layout.permutation(self.ndim)

    def transpose(self, *axes: Any) -> QArray:
        """The array with its axes in this order, by default reversed. The leaves are shared.

        >>> jq.quantize(jnp.ones((2, 3, 4)), jq.Scheme("int8", axis=0)).transpose(1, 0, 2)
        QArray(float32[3,2,4], Scheme('int8', axis=1), 32 bytes)
        """
        from jaxquant._ops.moves.transpose import transpose

        is_default = not axes or (len(axes) == 1 and axes[0] is None)
        return transpose(self, range(self.ndim)[::-1] if is_default else _spread_out(axes))

    def reshape(self, *shape: Any) -> QArray:
        """The same values in another shape, if each group then lies along one axis or covers some.

        Where axes are joined, a scale that served several of their indices is repeated.

        >>> jq.quantize(jnp.ones((2, 64)), "mxfp4").reshape(2, -1, 32)
        QArray(float32[2,2,32], Scheme('mxfp4'), 68 bytes)
        """
        from jaxquant._ops.moves.reshape import check_shape, reshape

        return reshape(self, check_shape(_spread_out(shape), self.shape))

    def astype(self, dtype: DTypeLike) -> QArray:
        """The array, standing for another float type. Nothing is rounded until it is dequantized.

        >>> jq.dequantize(jq.quantize([1.0], "int8").astype("bfloat16")).dtype.name
        'bfloat16'
        """
        from jaxquant._ops.moves.codes import astype

        return astype(self, dtype)

    def take(self, indices: ArrayLike, axis: int | None = None) -> QArray:
        """Gathers along an axis, as `jnp.take` does. JAX arrays of indices are clamped.

        >>> jq.quantize(jnp.ones((4, 64)), "nf4").take([3, 0], axis=0).shape
        (2, 64)
        """
        from jaxquant._ops.moves.index import take

        return take(self, indices, axis)

    def permuted(self, positions: ArrayLike) -> QArray:
        """The values of `take(positions, axis=-1)` for a permutation, with no code moved.

        A product permutes its input instead. The result has `.unpermuted`, which is this array,
        and `.sources`, the inverse permutation. It can be transposed, and cut along other axes.

        >>> jq.dequantize(jq.quantize([1, 2, 3], "int4", 1.0).permuted([2, 0, 1])).tolist()
        [3.0, 1.0, 2.0]
        """
        from jaxquant._ops.moves.permute import permuted

        return permuted(self, positions)

    def __getitem__(self, index: Any) -> QArray:
        """Takes integers, slices of whole bytes, and an array of indices for one axis."""
        from jaxquant._ops.moves.index import indexed

        return indexed(self, index)

    def __matmul__(self, other: ArrayLike | QArray) -> jax.Array:
        from jaxquant._ops.products.matmul import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        from jaxquant._ops.products.matmul import matmul

        return matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A QArray is not an array. Use `jaxquant.dequantize(q)` or `q.codes`, or run a model "
            "that holds QArrays through `jaxquant.quantized(fn)`."
        )

    def __repr__(self) -> str:
        try:
            shape, scheme = ",".join(map(str, self.shape)), spelled(self.scheme, self.ndim)
            return f"QArray({self.dtype.name}[{shape}], {scheme}, {self.nbytes:,} bytes)"
        except (AttributeError, TypeError, ValueError):
            # Tree utilities put anything in the leaves: specs, axes, labels.
            leaves = f"data={self.data!r}, scale={self.scale!r}"
            return f"QArray({leaves}, {self._layout.scheme})"


def _spread_out(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's methods take integers one by one, or in one sequence."""
    return tuple(arguments[0]) if len(arguments) == 1 and np.ndim(arguments[0]) else arguments


def stored_params(q: QArray) -> QParams:
    return QParams(q.scale, q.zero_point, q.tensor_scale)


def checked_shape(q: QArray) -> Shape:
    """The shape of the stored codes, once it is certain that the parameters fit it."""
    shape = q._layout.stored_shape(q.data.shape)
    groups = group_shape(shape, q._layout.extents(len(shape)))
    _check_dtypes(q)
    for name, leaf in vars(stored_params(q)).items():
        if leaf is not None and not fits(leaf.shape, groups):
            raise ValueError(
                f"The `{name}` of this QArray has shape {leaf.shape}, but codes of shape {shape} "
                f"under {q._layout.scheme} need {groups}, or 1 along an axis. Its leaves must be "
                f"sliced or sharded together; see `partition_specs`."
            )
    return shape


def _check_dtypes(q: QArray) -> None:
    integers = "int8", "uint8", "int16", "uint16", "int32"
    legal = {
        "data": (data_dtype(q._layout.format).name,),
        "scale": SCALE_DTYPES,
        "zero_point": SCALE_DTYPES if q._layout.scheme.offset else integers,
        "tensor_scale": ("float32",),
    }
    for name, dtypes in legal.items():
        if (leaf := getattr(q, name)) is not None and leaf.dtype.name not in dtypes:
            raise TypeError(
                f"The `{name}` of this QArray must hold {' or '.join(dtypes)}, but holds "
                f"{leaf.dtype}. When casting a tree, leave its QArrays alone with `is_leaf`."
            )


def fits(shape: Shape, full: Shape) -> bool:
    """Whether `shape` has the rank of `full` and broadcasts to it."""
    return len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True))
