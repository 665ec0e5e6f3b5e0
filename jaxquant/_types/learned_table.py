"""A `QArray` whose codebook was learned, and so differs from that of any other run."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from jaxquant._types.qarray import QArray

_LEAVES = "data", "scale", "zero_point", "tensor_scale"


class QArrayWithLearnedTable(QArray):
    """What `merge_quantizers` makes of a learned codebook.

    Orbax stores leaves and their paths, but no static data, and would decode these codes by the
    table of whatever tree it restores into. So the path of the codes has the table's checksum,
    and Orbax refuses a tree with another.
    """


def with_learned_table(q: QArray) -> QArray:
    return QArrayWithLearnedTable(**vars(q))


def _flatten(q: QArray) -> tuple[list[Any], Any]:
    return [getattr(q, name) for name in _LEAVES], (q._layout,)


def _flatten_with_keys(q: QArray) -> tuple[list[Any], Any]:
    children, static = _flatten(q)
    checksum = zlib.crc32(np.array(q._layout.scheme.values, "<f4").tobytes())
    keys = map(GetAttrKey, (f"data_for_codebook_{checksum:08x}", *_LEAVES[1:]))
    return list(zip(keys, children, strict=True)), static


def _unflatten(static: Any, children: Any) -> QArrayWithLearnedTable:
    return QArrayWithLearnedTable(*children, *static)


jax.tree_util.register_pytree_with_keys(
    QArrayWithLearnedTable, _flatten_with_keys, _unflatten, _flatten
)
