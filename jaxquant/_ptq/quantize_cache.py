"""`quantize_cache`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import is_qarray, is_quantized, leaves_with_keys, listed
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._interpret.call import POSITIONAL, Call, is_matrix, paths_of
from jaxquant._interpret.interpreter import Interpreter, Use
from jaxquant._interpret.patterns.matching import Matching
from jaxquant._ops.convert.hadamard import block_for, rotated
from jaxquant._ops.convert.quantize import quantize
from jaxquant._types.checks import check_flag, check_integer
from jaxquant._types.qarray import QArray, with_rotation
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, refuse_trellis, with_groups
from jaxquant._types.suspect import warn

_NARROW_BLOCK = 32


class _Packing(NamedTuple):
    scheme: Scheme
    depth: int  # The axis.
    # How many leading axes the rotation's signs span, or None for no rotation.
    rotation: int | None = None


def quantize_cache(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 1,
    scheme: SchemeLike = "int8",
    values: SchemeLike | None = None,
    rotate: bool | None = None,
) -> Any:
    """Quantizes the keys and values of a cache, whose axes it finds by their use.

    An array is quantized if `fn` writes some positions of it, and multiplies by it. Each position
    of each head gets scales of its own, so the cache stays packed under `quantized(fn)`.

    Args:
      fn: A step of decoding, as for `quantized`.
      *args: Its arguments, with fewer tokens than the cache holds. It is only traced.
      argnums: Which of them is the cache, or several. It may be empty or filled.
      scheme: Such as `"int8"`, `"float8_e4m3fn"` or `"uint4"`. Blocks run along a head's depth, so
        a `Scheme` has no `axis`. A format of under 8 bits that is only named gets blocks of 32.
      values: Another scheme for the values, which need fewer bits than the keys.
      rotate: Whether a Hadamard rotation spreads the outliers of the keys. By default it does
        under 8 bits, and warns if `fn` does not let it. With True, that is an error.

    Returns:
      The cache, with `QArray`s for its keys and values. A tuple, if `argnums` is a sequence.

    Example:
      >>> def step(query, keys, key, position):
      ...     keys = keys.at[:, position].set(key)
      ...     return jnp.einsum("hd,hsd->hs", query, keys), keys
      >>> x = jnp.ones((2, 64))
      >>> keys = jq.quantize_cache(step, x, jnp.zeros((2, 512, 64)), x, 0)
      >>> keys.scale.shape
      (2, 512, 1)
    """
    is_several = isinstance(argnums, tuple | list)
    given: Any = argnums if is_several else [argnums]
    numbers = [check_integer("argnums", number, minimum=0) for number in given]
    if max(numbers, default=len(args)) >= len(args):
        raise ValueError(f"`argnums` is {argnums!r}, but `fn` is given {len(args)} arguments.")
    of_keys = _check_scheme("scheme", scheme)
    of_values = of_keys if values is None else _check_scheme("values", values)
    is_asked = rotate is not None and check_flag("rotate", rotate)
    rotates = is_asked or (rotate is None and of_keys._code_format.bits < 8)

    call = Call(fn, *args)
    owners = {i: keys[1] for i, keys in enumerate(call.keys) if keys[0] == POSITIONAL}
    found = _find_caches(call, [i for i in owners if owners[i] in numbers])
    packings = {
        i: _Packing(of_values if roles == {"values"} else of_keys, depth)
        for i, (depth, roles) in found.items()
    }
    paths = paths_of(call, found)
    shared = [paths[i] for i, (_, roles) in found.items() if len(roles) > 1]
    if shared and of_values != of_keys:
        raise ValueError(f"`values` cannot differ from `scheme`, as {listed(shared)} holds both.")
    keys = [i for i, (_, roles) in found.items() if rotates and roles == {"keys"}]
    # `scan` gives each layer of a stack its own signs back, and a reshape may cut the rotation.
    for rotation in (0, 1, None) if keys else (None,):
        packings |= {i: packings[i]._replace(rotation=rotation) for i in keys}
        if (obstacle := _obstacle(call, packings)) is None:
            break
    else:
        raise ValueError(f"The cache would not stay packed under this `scheme`: {obstacle}.")
    if rotates and (shared or (keys and rotation is None)):
        why = f"{listed(shared)} holds values too" if shared else "`fn` moves or cuts their depth"
        if is_asked:
            raise ValueError(f"The keys cannot be rotated, as {why}. Pass `rotate=False`.")
        warn(f"The keys are not rotated, as {why}, and so lose more. `rotate=False` settles it.")

    leaves = [_packed(x, packings[i]) if i in packings else x for i, x in enumerate(call.leaves)]
    caches = [
        with_leaves_and_ties(args[number], [leaves[i] for i in owners if owners[i] == number])
        for number in numbers
    ]
    return tuple(caches) if is_several else caches[0]


def _check_scheme(name: str, given: SchemeLike) -> Scheme:
    scheme = as_scheme(given)
    refuse_trellis(name, scheme)
    if scheme.axis not in ((None,) if scheme.block_size is None else (-1,)) or scheme.batch_dims:
        raise ValueError(f"`{name}` is {scheme}, but must name no axes: those are found by use.")
    is_bare = not isinstance(given, Scheme) and scheme.block_size is None
    is_narrow = is_bare and scheme._code_format.bits < 8
    return with_groups(scheme, {-1: _NARROW_BLOCK}) if is_narrow else scheme


def _find_caches(call: Call, positions: Sequence[int]) -> dict[int, tuple[int, set[str]]]:
    """For each cache among these leaves, the axis of its depth, and what it holds."""
    floats = [i for i in positions if is_matrix(x := call.leaves[i]) and not is_quantized(x)]
    found = defaultdict(list)
    for use in _trial(call, dict.fromkeys(floats, _with_scale_for_each_value))[0]:
        found[use.leaf.position].append(use)
    caches = {}
    for i in floats:
        writes = [use for use in found[i] if use.kind == "update"]
        products = [use for use in found[i] if use.kind not in ("update", "lookup") and use.inputs]
        if not (writes and products):
            continue
        contracted = {axis for use in products for axis in use.inputs}
        free = {axis for use in products for axis in use.outputs}
        whole = (contracted | free).difference(*(use.outputs for use in writes))
        if len(depths := [axis for axis in whole if call.leaves[i].shape[axis] > 1]) != 1:
            raise ValueError(
                f"The positions of {writes[0].leaf.path!r} cannot be told from its depth. In this "
                f"call, `fn` must write some of its positions, and all of their depth."
            )
        roles = {"keys": depths[0] in contracted, "values": depths[0] in free}
        caches[i] = depths[0], {role for role, has_it in roles.items() if has_it}
    if not caches:
        lost = (use for i in floats for use in found[i] if use.kind == "dequantized")
        hint = next((f" As for {use.leaf.path!r}, {use.reason}." for use in lost), "")
        raise ValueError(
            f"`argnums` names no float array that `fn` writes to, by `.at[...].set` or "
            f"`dynamic_update_slice`, and multiplies by.{hint}"
        )
    return caches


def _obstacle(call: Call, packings: Mapping[int, _Packing]) -> str | None:
    """Why a step would not give these caches back in the form in which it gets them."""
    makers = {i: partial(_packed, packing=packing) for i, packing in packings.items()}
    uses, given, returned = _trial(call, makers)
    for use in uses:
        # Where no kernel serves a product, that alone gets floats.
        is_lost = use.kind == "dequantized" and not use.inputs
        if is_lost and use.leaf.position in packings:
            return f"{use.leaf.path!r} is dequantized at `{use.primitive}`, as {use.reason}"
    shapes = {q.shape for q in given}
    changed = [q for q in returned if q.shape in shapes and _form(q) not in map(_form, given)]
    return f"`fn` returns {changed[0]} with other leaves than it is given" if changed else None


def _trial(
    call: Call, makers: Mapping[int, Callable[[Any], QArray]]
) -> tuple[list[Use], list[QArray], list[QArray]]:
    """Traces the call with some leaves packed: their uses, and the `QArray`s that go in and out."""
    interpreter = Interpreter(Matching())

    def run(arrays: list[Any]) -> Any:
        leaves = enumerate(call.with_arrays(arrays).leaves)
        packed = call.with_leaves(makers[i](x) if i in makers else x for i, x in leaves)
        result, changes = packed.trace().evaluate(interpreter, packed.tracked())
        trees = packed.leaves, (result, changes.values)
        return [[x for _, x in leaves_with_keys(tree) if is_qarray(x)] for tree in trees]

    given, returned = jax.eval_shape(run, call.arrays)
    return list(interpreter.uses), given, returned


def _form(q: QArray) -> Any:
    leaves, structure = jax.tree.flatten(q)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


@jax.jit
def _with_scale_for_each_value(x: jax.Array) -> QArray:
    """Any part of it can be written, and any move keeps it packed."""
    return quantize(x, Scheme("int8", axis=tuple(range(x.ndim))))


@partial(jax.jit, static_argnames="packing")
def _packed(x: jax.Array, packing: _Packing) -> QArray:
    """The depth is stored last, so that a position's codes lie together."""
    order = [*(axis for axis in range(x.ndim) if axis != packing.depth), packing.depth]
    x, depth = x.transpose(order), x.shape[packing.depth]
    block: Any = packing.scheme.block_size
    scheme = with_groups(packing.scheme, {-1: min(block or depth, depth)})
    if packing.rotation is None:
        return quantize(x, scheme).transpose(np.argsort(order).tolist())
    # Without random signs, a mean that the channels share would gather in one of them.
    signs: Any = np.random.RandomState(0).choice([-1, 1], depth).astype(np.float32)
    shape = [length if axis < packing.rotation else 1 for axis, length in enumerate(x.shape[:-1])]
    signs, size = jnp.broadcast_to(signs, (*shape, depth)), block_for(depth)
    q = quantize(rotated(x.astype(jnp.float32) * signs, size), scheme).astype(x.dtype)
    q = with_rotation(q, signs, size)
    return q.transpose(np.argsort(order).tolist())
