"""Puts the leaves of a file into a tree of the caller's own classes."""

import dataclasses
import itertools
from collections import Counter
from typing import Any

import jax

from jaxquant._arguments.nodes import map_nodes
from jaxquant._arguments.paths import (
    Keys,
    is_stored_leaf,
    is_variable,
    leaves_with_keys,
    listed,
    path_of,
    with_children,
)
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._io.native.arrays import host_bits
from jaxquant._io.native.callables import arrays_held, is_function
from jaxquant._io.native.nodes import Omitted, Settings
from jaxquant._io.native.settings import base_checksum, has_settings, settings_of
from jaxquant._ops.moves.low_rank import stacked_axes
from jaxquant._training.learned.quantizer import Recalibrated
from jaxquant._training.moment import Moment, is_moment
from jaxquant._types.adapted import Adapted
from jaxquant._types.frozen import HEXADECIMAL_BITS
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.scheme import E8M0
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
        node = _with_factors(node, *(_outline((*keys, name), stored) for name in ("down", "up")))
    if is_moment(node) and keys in stored:
        return node.codes  # The file has it as floats, in the shape and the box of the codes.
    if (settings := stored.get((*keys, Settings))) is None:
        _check_scale_rule(keys, node)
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


def _check_scale_rule(keys: Keys, node: Any) -> None:
    """Release 0.1 stored no schemes. Only a quantizer without stored scales needs their rule."""
    if not isinstance(node, Recalibrated) or node.scheme.scale_rule != "ceil":
        return
    if node.scheme.scale_dtype == E8M0 and node.scheme._code_format.bits > 4:
        warn(
            f"The file has no scheme for the quantizer at {path_of(keys)!r}, so its MX scales "
            f"round up, as those of `like` do. Under a name such as 'mxfp8', release 0.1 rounded "
            f"them down. For those values, make `like` with the name in a Scheme, as in "
            f"`weights=Scheme('mxfp8')`. Saving the result stores its scheme."
        )


def _decompress(keys: Keys, own: Any, found: dict[Keys, Any]) -> None:
    """Where `like` has floats for a compressed moment, as for release 0.1's accumulators."""
    parts = [(*keys, name) for name in ("codes", "grids", "age")]
    dtypes = [str(getattr(found.get(part), "dtype", None)) for part in parts]
    if dtypes == ["uint8", "uint16", "uint32"] and str(getattr(own, "dtype", "")) in FLOAT_NAMES:
        codes, grids, age = map(found.pop, parts)
        found[keys] = Moment(codes, grids, age, own.dtype.name).dequantize()


def _outline(keys: Keys, stored: dict[Keys, Any]) -> jax.ShapeDtypeStruct | None:
    """That of a factor in the file, or of its compressed moment."""
    array: Any = stored.get(keys, stored.get((*keys, "codes")))
    return jax.ShapeDtypeStruct(array.shape, "float32") if hasattr(array, "shape") else None


def _with_factors(own: Adapted, down: Any, up: Any) -> Adapted:
    """Release 0.1 took heads for a stack, and gave each place of a tied weight its own factors."""
    if down is None or up is None:
        return own
    if stacked_axes(own.base, down.shape, up.shape) is None:
        return own
    if own.up is None:
        return dataclasses.replace(own, down=down, up=up, _tie=None) if own._borrows else own
    shapes = [jax.tree.leaves(factor)[0].shape for factor in (own.down, own.up)]
    if shapes == [down.shape, up.shape] or shapes[1][-1] != up.shape[-1]:
        return own
    if is_variable(own.up):
        down, up = with_children(own.down, [down]), with_children(own.up, [up])
    return dataclasses.replace(own, down=down, up=up)


def _has_data(leaf: Any) -> bool:
    return not isinstance(leaf, Omitted) or bool(leaf.arrays)


def _fitted(keys: Keys, own: Any, stored: Any) -> Any:
    if isinstance(stored, Omitted) and callable(own):
        _check_function(path_of(keys), own, stored.arrays)
        return own
    if _kind(own) != _kind(stored) and not _has_hexadecimal_digits(keys, own, stored):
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


def _has_hexadecimal_digits(keys: Keys, own: Any, stored: Any) -> bool:
    """Whether it is a quantizer's frozen part as release 0.1 had it, which is still read."""
    is_frozen = any(a in ("start", "lower") and type(b) is int for a, b in itertools.pairwise(keys))
    shape = getattr(stored, "shape", ())
    if not is_frozen or not shape:
        return False
    if keys[-1] == "grids":  # Those of its moment go with the codes, whose shape is checked.
        return True
    return getattr(own, "shape", ()) == (*shape[:-1], (shape[-1] - 1) * HEXADECIMAL_BITS + 1)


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
