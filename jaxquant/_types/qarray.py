"""`QArray`: codes, the parameters that give them values, and their layout."""

from __future__ import annotations

import dataclasses
import math
import sys
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import data_dtype
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.input_spec import ActivationSetting, InputSpec
from jaxquant._types.layout import Layout
from jaxquant._types.misuse import check_rebuilt
from jaxquant._types.params import QParams
from jaxquant._types.scheme import SCALE_DTYPES, Scheme, SchemeLike, spelled, with_axes

_LEAVES = "data", "scale", "zero_point", "tensor_scale"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """Holds a quantized array. `quantize`, `from_codes` and `from_packed` make one.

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

    Example:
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

    # No fields here: `with_input` and `with_learned_table` give an array others.
    _input = InputSpec()
    _learned = False

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        check_rebuilt(self, sys._getframe(1).f_back)

    if TYPE_CHECKING:
        # These need the operations, so `_ops/methods.py` defines and documents them.

        @staticmethod
        def from_codes(
            codes: ArrayLike,
            scheme: SchemeLike,
            scale: ArrayLike | QParams,
            zero_point: ArrayLike | None = None,
            *,
            dtype: DTypeLike = ...,
        ) -> QArray: ...
        @staticmethod
        def from_packed(
            data: ArrayLike | bytes,
            shape: Shape,
            scheme: SchemeLike,
            scale: ArrayLike | QParams,
            zero_point: ArrayLike | None = None,
            *,
            dtype: DTypeLike = ...,
        ) -> QArray: ...
        @property
        def codes(self) -> jax.Array: ...
        @property
        def params(self) -> QParams: ...
        @property
        def T(self) -> QArray: ...  # noqa: N802
        @property
        def mT(self) -> QArray: ...  # noqa: N802
        @property
        def at(self) -> Any: ...
        def transpose(self, *axes: Any) -> QArray: ...
        def reshape(self, *shape: Any) -> QArray: ...
        def astype(self, dtype: DTypeLike) -> QArray: ...
        def take(self, indices: ArrayLike, axis: int | None = None) -> QArray: ...
        def permuted(self, positions: ArrayLike) -> QArray: ...
        def __getitem__(self, index: Any) -> QArray: ...
        def __matmul__(self, other: ArrayLike | QArray) -> jax.Array: ...
        def __rmatmul__(self, other: ArrayLike) -> jax.Array: ...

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
        """The shape of the values, whatever the packing and the stored order of the codes."""
        stored = self._layout.stored_shape(self.data.shape)
        return tuple(stored[axis] for axis in self._permutation)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.data.shape)

    @property
    def size(self) -> int:
        """The number of values."""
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
    def sources(self) -> jax.Array | None:
        """After `permuted`, the column for which each stored column stands. Otherwise None."""
        return self._input.sources

    @property
    def unpermuted(self) -> QArray:
        """The array with its columns in their stored order, as it was before `permuted`."""
        return untransformed(self) if self._input.permuted else self

    @property
    def _unmappable_axes(self) -> int:
        """How many of the leaves' last axes `vmap` may not take."""
        layout = self._layout
        blocked = [-axis for axis, block in layout.blocks.items() if block > 1]
        needs_last = layout.packs_last_axis or bool(self._input.transform)
        return max(len(layout.order), int(needs_last), *blocked)

    @property
    def _permutation(self) -> tuple[int, ...]:
        return self._layout.permutation(self.ndim)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A QArray is not an array. Use `jaxquant.dequantize(q)` or `q.codes`, or run a model "
            "that holds QArrays through `jaxquant.quantized(fn)`."
        )

    def __repr__(self) -> str:
        try:
            values = f"{self.dtype.name}[{','.join(map(str, self.shape))}]"
            parts = [values, spelled(self.scheme, self.ndim), f"{self.nbytes:,} bytes"]
        except (AttributeError, TypeError, ValueError):
            # Tree utilities put anything in the leaves: specs, axes, labels.
            parts = [f"data={self.data!r}", f"scale={self.scale!r}", repr(self._layout.scheme)]
        return f"QArray({', '.join(parts + self._input.described())})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the flat state that every release has written, and names no private class."""
        spec = self._input
        state = {name: getattr(self, name) for name in _LEAVES} | spec.leaves()
        state |= {"activations": spec.activations, "block": spec.rotation_block}
        state |= {"_layout": tuple(self._layout), "learned": self._learned}
        return object.__new__, (QArray,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        static = state.get("activations"), state.get("block", 0), "sources" in state
        vars(self).update(
            {name: state[name] for name in _LEAVES}, _layout=Layout(*state["_layout"])
        )
        q = _retyped(self, InputSpec.from_leaves(static, state), state.get("learned", False))
        vars(self).update(vars(q))
        object.__setattr__(self, "__class__", type(q))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KeyedQArray(QArray):
    """The pytree node of a `QArray` that has other keys than the usual four. It adds no behaviour.

    `QArray` itself must stay a registered dataclass, whose keys are fixed: JAX flattens those
    without calling Python, and cannot read their pickled tree structures as any other kind of node.
    """

    _input: InputSpec
    _learned: bool  # Whether its codebook is, and so differs from that of any other run.


def _flatten(q: QArray) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    leaves = q.data, q.scale, q.zero_point, q.tensor_scale, *q._input.leaves().values()
    return leaves, (q._layout, q._input.static, q._learned)


def _flatten_with_keys(q: QArray) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves, static = _flatten(q)
    names = [*_LEAVES, *q._input.leaves()]
    if q._learned:
        # Orbax stores leaves and their paths but no static data, and would decode these codes by
        # the table of whatever tree it restores into. With this path it refuses another table.
        checksum = zlib.crc32(np.array(q._layout.scheme.values, "<f4").tobytes())
        names[0] = f"data_for_codebook_{checksum:08x}"
    return list(zip(map(GetAttrKey, names), leaves, strict=True)), static


def _unflatten(static: tuple[Any, ...], leaves: Iterable[Any]) -> KeyedQArray:
    (layout, steps, learned), (data, scale, zero_point, tensor_scale, *of_input) = static, leaves
    keyed = dict(zip(InputSpec(*steps).leaves(), of_input, strict=True))
    spec = InputSpec.from_leaves(steps, keyed)
    q = KeyedQArray(data, scale, zero_point, tensor_scale, layout, spec, learned)
    check_rebuilt(q, sys._getframe().f_back)
    return q


jax.tree_util.register_pytree_with_keys(KeyedQArray, _flatten_with_keys, _unflatten, _flatten)


def _retyped(q: QArray, spec: InputSpec, learned: bool) -> QArray:
    fields = q.data, q.scale, q.zero_point, q.tensor_scale, q._layout
    return QArray(*fields) if spec.is_plain and not learned else KeyedQArray(*fields, spec, learned)


def with_learned_table(q: QArray) -> QArray:
    return _retyped(q, q._input, True)


def with_input(q: QArray, **fields: Any) -> QArray:
    """`q` with these fields of its `InputSpec` replaced."""
    return _retyped(q, q._input._replace(**fields), q._learned)


def with_sources(q: QArray, sources: jax.Array) -> QArray:
    return with_input(q, permuted=True, sources=sources)


def with_activations(
    q: QArray, activations: ActivationSetting, low: Any = None, high: Any = None
) -> QArray:
    if q._input.permuted:
        raise ValueError(f"The columns of {q} are permuted, so it cannot carry activations.")
    return with_input(q, activations=activations, low=low, high=high)


def with_rotation(q: QArray, smoothing: jax.Array, block: int) -> QArray:
    return with_input(q, smoothing=smoothing, rotation_block=block)


def without_activations(q: QArray) -> QArray:
    """A rotated array keeps any that it has, as they are meant for rotated inputs."""
    return q if q._input.transform else with_input(q, activations=None, low=None, high=None)


def untransformed(q: QArray) -> QArray:
    """The array that the codes stand for, without a permutation or a rotation of its columns."""
    if not q._input.transform:
        return q
    return with_input(q, permuted=False, sources=None, rotation_block=0, smoothing=None)


def check_untransformed(q: QArray) -> None:
    if q._input.transform:
        or_else = ", or use `.unpermuted` and `.sources`" if q._input.permuted else ""
        raise DeclinedError(
            f"The columns of {q} are {q._input.transform}, which this operation cannot keep. "
            f"Dequantize it{or_else}."
        )


def stored_params(q: QArray) -> QParams:
    """The parameters, with their axes in the stored order."""
    return QParams(q.scale, q.zero_point, q.tensor_scale)


def from_stored(data: Any, params: QParams, layout: Layout) -> QArray:
    return QArray(data, params.scale, params.zero_point, params.tensor_scale, layout)


def with_params(q: QArray, params: QParams) -> QArray:
    """`q` with other stored parameters."""
    return dataclasses.replace(q, **vars(params))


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
