"""Between a `QArray` and the codes and parameters that a file holds, whatever its format."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._io import streams
from jaxquant._io.deferred import Deferred, computed
from jaxquant._io.text import shown
from jaxquant._types.formats import data_dtype, storage_bits
from jaxquant._types.groups import Shape, align_extents, group_shape
from jaxquant._types.layout import layout_for
from jaxquant._types.params import present
from jaxquant._types.qarray import QArray, with_sources
from jaxquant._types.scheme import Scheme, extents_of


def groups_of(scheme: Scheme, shape: Shape) -> Shape:
    return group_shape(shape, align_extents(extents_of(scheme, len(shape)), len(shape)))


def in_groups(format: Any, size: int, shape: Shape, **options: Any) -> Scheme:
    """Groups of `size` inputs. One that spans its row is spelled as a scale for each row."""
    if size >= shape[-1]:
        return Scheme(format, axis=tuple(range(-len(shape), -1)), **options)
    return Scheme(format, block_size=size, **options)


def qarray(
    scheme: Scheme,
    shape: Shape,
    dtype: np.dtype,
    data: Any,
    scale: Any,
    zero_point: Any = None,
    tensor_scale: Any = None,
    sources: np.ndarray | None = None,
) -> QArray:
    """A `QArray` of `Deferred` leaves. Its scheme takes the type of `scale`."""
    layout = layout_for(dataclasses.replace(scheme, scale_dtype=scale.dtype), shape, dtype)
    q = QArray(data, scale, zero_point, tensor_scale, layout)
    if sources is None:
        return q
    leaf: Any = computed((*[1] * (len(shape) - 1), len(sources)), np.int32, sources.copy)
    return with_sources(q, leaf)


def integer_codes(
    stream: Deferred, length: int, scheme: Scheme, sources: np.ndarray | None = None
) -> Deferred:
    """The `data` for rows of unsigned codes, which a signed scheme counts from their middle."""
    format = scheme._code_format
    bits, is_signed = format.bits, getattr(format, "signed", False)
    width, dtype = streams.bytes_for(length, bits), data_dtype(format)
    stream = stream.cropped((*stream.shape[:-1], width))
    if length * bits % 8:
        # Files pad the last byte of a row with anything.
        stream = stream.converted(
            lambda rows: streams.pack(streams.unpack(rows, bits, length), bits), width
        )
    if sources is not None:
        stream = stream.converted(streams.ColumnOrder(sources, bits), width)
    if storage_bits(format) > bits:
        middle = is_signed << (bits - 1)
        return stream.converted(
            lambda rows: streams.unpack(rows, bits, length) - middle,
            width,
            length,
            dtype=dtype,
        )
    if not is_signed:
        return stream
    # Whole rows, where they end within a tile, so that the padding stays zero.
    count, size = streams.tile_of(bits)
    top = streams.top_bits(length, bits)
    return stream.converted(
        lambda rows: np.bitwise_xor(rows, top[:, : rows.shape[1]], out=rows).view(dtype),
        width if length % count else size,
        dtype=dtype,
    )


def sorted_by_group(name: str, groups: np.ndarray, size: int) -> np.ndarray | None:
    """The columns in an order that makes each group a run, or None if each already is."""
    in_order = np.arange(len(groups)) // size
    if (groups == in_order).all():
        return None
    sources = np.argsort(groups, kind="stable")
    if (groups[sources] != in_order).any():
        raise ValueError(
            f"The tensor {shown(name)} does not put {size} inputs in each group, as the weight's "
            f"settings say."
        )
    return sources.astype(np.int32)


def group_extents(q: QArray) -> Shape:
    """How many values along each axis share their parameters."""
    blocks = q._layout.extents(q.ndim)
    leaves = present(q.params)
    return tuple(
        q.shape[axis] if all(leaf.shape[axis] == 1 for leaf in leaves) else blocks[stored]
        for axis, stored in enumerate(q._permutation)
    )


def regrouped(q: QArray, leaf: Any, blocks: Any) -> np.ndarray:
    """A leaf of `q.params`, repeated for `blocks`, each of which must lie within one group."""
    leaf = np.asarray(leaf)
    for axis, (length, extent, block) in enumerate(
        zip(q.shape, group_extents(q), blocks, strict=True)
    ):
        if extent != block or leaf.shape[axis] != -(-length // block):
            leaf = leaf.take(np.arange(0, length, block) // extent, axis, mode="clip")
    return leaf
