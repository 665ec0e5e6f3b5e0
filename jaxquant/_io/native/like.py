"""Puts the leaves of a file into a tree of the caller's own classes."""

import dataclasses
from collections import Counter
from typing import Any

import jax

from jaxquant._arguments.nodes import map_nodes
from jaxquant._arguments.paths import (
    Keys,
    is_stored_leaf,
    leaves_with_keys,
    listed,
    path_of,
)
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._io.native.arrays import host_bits
from jaxquant._io.native.callables import arrays_held, is_function
from jaxquant._io.native.nodes import Omitted, Settings
from jaxquant._io.native.released import (
    check_scale_rule,
    has_hexadecimal_digits,
    with_stored_factors,
)
from jaxquant._io.native.settings import base_checksum, has_settings, settings_of
from jaxquant._training.moment import Moment, is_moment
from jaxquant._types.adapter import Adapted
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.suspect import warn


def fill(like: Any, loaded: Any) -> Any:
    stored = dict(leaves_with_keys(loaded))
    found = {keys: leaf for keys, leaf in stored.items() if not isinstance(leaf, Settings)}
    # Moments come first, since they stand within adapters and quantizers too.
    for is_wanted in is_moment, has_settings:
        like = map_nodes(lambda keys, node: _as_saved(keys, node, stored), like, is_wanted)
    wanted = list(leaves_with_keys(like, is_leaf=is_stored_leaf))
    for keys, own in wanted:
        _decompress(keys, own, found)
    expected = {keys for keys, _ in wanted}
    missing = [keys for keys, leaf in wanted if keys not in found and not callable(leaf)]
    extra = [keys for keys, leaf in found.items() if keys not in expected and _has_data(leaf)]
    if missing or extra:
        raise ValueError(
            f"`like` does not have the structure of the file. Only in `like`: "
            f"{listed(map(path_of, missing))}. Only in the file: {listed(map(path_of, extra))}."
        )
    leaves = [_fitted(keys, own, found.get(keys, Omitted([]))) for keys, own in wanted]
    # By their bits, since a file of version 1 has a copy for each use of a layer.
    return with_leaves_and_ties(like, leaves, _have_same_bits, is_stored_leaf)


def _as_saved(keys: Keys, node: Any, stored: dict[Keys, Any]) -> Any:
    """A node of `like`, with the static fields that go with the file's leaves."""
    if isinstance(node, Adapted):
        node = with_stored_factors(keys, node, stored)
    if is_moment(node) and keys in stored:
        return node.codes  # The file has it as floats, in the shape and the box of the codes.
    if (settings := stored.get((*keys, Settings))) is None:
        check_scale_rule(keys, node)
        return node
    if settings.fields.keys() != settings_of(node).keys():
        raise ValueError(
            f"At {path_of(keys)!r}, `like` has a {type(node).__name__}, but the file has another "
            f"kind of node, with {listed(settings.fields)}."
        )
    if settings.base is not None and base_checksum(node.base) not in (settings.base, None):
        raise ValueError(
            f"The adapter at {path_of(keys)!r} was trained on another base than `like` has, which "
            f"is {node.base}. Make `like` from the quantized tree that it was trained on."
        )
    return dataclasses.replace(node, **settings.fields)


def _decompress(keys: Keys, own: Any, found: dict[Keys, Any]) -> None:
    """Where `like` has floats for a compressed moment, as for release 0.1's accumulators."""
    parts = [(*keys, name) for name in ("codes", "grids", "age")]
    dtypes = [str(getattr(found.get(part), "dtype", None)) for part in parts]
    if dtypes == ["uint8", "uint16", "uint32"] and str(getattr(own, "dtype", "")) in FLOAT_NAMES:
        codes, grids, age = map(found.pop, parts)
        found[keys] = Moment(codes, grids, age, own.dtype.name).dequantize()


def _has_data(leaf: Any) -> bool:
    return not isinstance(leaf, Omitted) or bool(leaf.arrays)


def _fitted(keys: Keys, own: Any, stored: Any) -> Any:
    if isinstance(stored, Omitted) and callable(own):
        _check_function(path_of(keys), own, stored.arrays)
        return own
    if _kind(own) != _kind(stored) and not has_hexadecimal_digits(keys, own, stored):
        raise ValueError(
            f"At {path_of(keys)!r}, `like` has {_kind(own)}, but the file has {_kind(stored)}."
        )
    return stored


def _check_function(path: str, own: Any, saved: list[Any]) -> None:
    held = arrays_held(own)
    is_traced = any(isinstance(array, jax.core.Tracer) for array in held)
    if saved and (is_traced or Counter(map(_bits, held)) != Counter(map(_bits, saved))):
        raise ValueError(
            f"The function at {path!r} held other arrays than that of `like` does. `load(path)` "
            f"gives them. If they are weights, make them leaves, as `jax.tree_util.Partial` does."
        )
    if held and not saved and not is_function(own):
        warn(
            f"The {type(own).__name__} at {path!r} is no pytree, so its arrays are those of "
            f"`like`, and not from the file."
        )


def _bits(array: Any) -> tuple[Any, ...]:
    array = host_bits(array)
    return array.dtype, array.shape, array.tobytes()


def _have_same_bits(one: Any, other: Any) -> bool:
    def contents(leaf: Any) -> Any:
        parts, structure = jax.tree.flatten(leaf)
        return structure, list(map(_bits, parts))

    return one is other or contents(one) == contents(other)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Omitted) or callable(leaf):
        return "a function"
    return f"the shape {tuple(getattr(leaf, 'shape', ()))}"
