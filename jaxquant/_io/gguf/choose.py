"""Finds the smallest GGUF type that holds every value of a `QArray` exactly.

That need not be the array's own scheme. Codes fit a wider type, less their zero point. A scale can
be repeated for shorter blocks, and can change its dtype if it keeps its value.
"""

from typing import Any

import numpy as np

from jaxquant._io.gguf.types import BLOCK_TYPES, GGUF_PRESETS, BlockType, Fields
from jaxquant._io.streams import unpack
from jaxquant._io.weights import group_extents, regrouped
from jaxquant._types.formats import IntFormat, level_range, storage_bits
from jaxquant._types.params import has_offset
from jaxquant._types.qarray import QArray, checked_shape
from jaxquant._types.scheme import Scheme, extents_of, spelled


class _MisfitError(Exception):
    """Says why a type that has room for the codes cannot hold the array."""


def choose_type(name: str, q: QArray) -> tuple[BlockType, Fields]:
    checked_shape(q)
    reason = f"its types are {', '.join(GGUF_PRESETS)}"
    for kind in BLOCK_TYPES:
        if _has_room(q, kind.scheme):
            try:
                return kind, _fields(q, kind)
            except _MisfitError as misfit:
                reason = str(misfit)
    raise ValueError(
        f"GGUF cannot hold {name!r}, which has {spelled(q.scheme, q.ndim)} and the shape "
        f"{q.shape}: {reason}."
    )


def _has_room(q: QArray, scheme: Scheme) -> bool:
    """Whether `scheme` has a code for each of `q`'s, and the same kinds of parameters."""
    if q.tensor_scale is not None or has_offset(q.params) != scheme.offset:
        return False
    parameters: list[Any] = [q.scale, q.zero_point] if scheme.offset else [q.scale]
    if any(isinstance(leaf, QArray) != bool(scheme.scale_scheme) for leaf in parameters):
        return False
    if scheme.scale_scheme and not all(_has_room(p, scheme.scale_scheme) for p in parameters):
        return False
    ours, theirs = q._layout.scheme._bare_format, scheme._bare_format
    if not (isinstance(ours, IntFormat) and isinstance(theirs, IntFormat)):
        return ours == theirs
    low, high = level_range(q._layout.format)
    is_plain = scheme.offset or q.zero_point is None or not q.size
    zero_points = np.asarray(0 if is_plain else q.zero_point)
    lowest, highest = level_range(scheme._code_format)
    return lowest <= low - int(zero_points.max()) and high - int(zero_points.min()) <= highest


def _fields(q: QArray, kind: BlockType) -> Fields:
    if q._input.transform:
        raise _MisfitError(f"its columns are {q._input.transform}, for which GGUF has no field")
    if not q.ndim or q.shape[-1] % kind.length:
        raise _MisfitError(f"its rows must be a multiple of {kind.length} long")
    if not q.size:
        return {"q": np.empty(0, np.uint8)}
    scheme, subs = kind.scheme, kind.scheme.scale_scheme
    if subs is None:
        fields = {"d": _floats(q, "scale", scheme)}
        if scheme.offset:
            fields["m"] = _floats(q, "zero_point", scheme)
        return fields | {"q": _levels(q, scheme)}
    params = q.params
    if (
        group_extents(q) != extents_of(scheme, q.ndim)
        or params.scale.size * scheme.block_size != q.size
    ):
        raise _MisfitError(
            f"its two-level scales must be grouped like those of {kind.name.lower()}"
        )
    fields = {"d": _floats(params.scale, "scale", subs), "s": _levels(params.scale, subs)}
    if scheme.offset:
        fields["m"] = _floats(params.zero_point, "scale", subs)
        fields["n"] = _levels(params.zero_point, subs)
    return fields | {"q": _levels(q, scheme)}


def _levels(q: QArray, scheme: Scheme) -> np.ndarray:
    """Each code less its zero point, as a byte."""
    format, bits = q._layout.format, storage_bits(q._layout.format)
    if q._layout.order:
        codes = np.array(q.codes, order="C").view(np.uint8)
    else:
        codes = unpack(np.ascontiguousarray(q.data).reshape(1, -1), bits, q.size)
        if isinstance(format, IntFormat) and format.signed:
            codes ^= 1 << bits - 1
            codes -= 1 << bits - 1
    if q.zero_point is not None and not scheme.offset:
        zero_points = _for_each_block(q, "zero_point", scheme).astype(np.uint8).reshape(-1, 1)
        codes = codes.reshape(len(zero_points), -1) - zero_points
    return codes.reshape(-1)


def _floats(q: QArray, name: str, scheme: Scheme) -> np.ndarray:
    """The bytes of a parameter, with an item for each of `scheme`'s blocks."""
    leaf = _for_each_block(q, name, scheme)
    if leaf.dtype != scheme.scale_dtype:
        with np.errstate(all="ignore"):
            exact = leaf.astype(np.float32)
            leaf = exact.astype(scheme.scale_dtype)
            if (leaf.astype(np.float32) != exact).any():
                noun = "scales" if name == "scale" else "offsets"
                raise _MisfitError(f"its {noun} are not exact in {scheme.scale_dtype}")
    return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)


def _for_each_block(q: QArray, name: str, scheme: Scheme) -> np.ndarray:
    blocks: Any = extents_of(scheme, q.ndim)
    if group_extents(q)[-1] % blocks[-1]:
        raise _MisfitError(f"each {blocks[-1]} neighbours along its last axis must share a scale")
    return regrouped(q, getattr(q.params, name), blocks)
