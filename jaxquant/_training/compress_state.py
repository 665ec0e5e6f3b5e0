"""`compress_state`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._arguments.paths import listed, path_of, unboxed
from jaxquant._training.find_moments import find_moments, is_float_array, leaf_keys
from jaxquant._training.moment import Moment, is_moment
from jaxquant._types.checks import check_integer


class Optimizer(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def compress_state(optimizer: Any, *, min_size: int = 4096, keep: str | None = None) -> Any:
    """Makes an optax optimizer store its moments in 8 bits between steps.

    NaN and ±inf in a moment come back as NaN, in the same place. Zero stays zero, and nothing else
    becomes zero in a moment that has no negative values. Rounding is dithered, so slow averages
    keep moving. Counts, hyperparameters, accumulated gradients, copies of parameters and
    preconditioners are not changed.

    Narrower gradients and parameters are widened to float32 for the optimizer, so their updates are
    float32. No derivative passes through a stored moment.

    Args:
      optimizer: Anything with optax's `init` and `update`. Extra arguments are passed on.
      min_size: Moments with fewer values stay floats.
      keep: A regular expression. Moments stay floats if it is found in their path within the
        state, such as `"0/nu/embedding"`.

    Returns:
      An optimizer whose state has the structure of the given one's, with a node in place of each
      moment. That node's `.dequantize()` gives its values.

    Example:
      >>> import optax
      >>> optimizer = jq.compress_state(optax.adam(1e-3))
      >>> params = {"w": jnp.ones((64, 64))}
      >>> updates, state = optimizer.update(params, optimizer.init(params))
      >>> state[0].nu["w"].codes.dtype
      dtype('uint8')
    """
    if not all(callable(getattr(optimizer, name, None)) for name in Optimizer._fields):
        raise TypeError(
            f"`optimizer` must have the functions `init` and `update`, as `optax.adam(1e-3)` does, "
            f"but is {optimizer!r}."
        )
    min_size = check_integer("min_size", min_size, minimum=1)
    pattern = _check_pattern(keep)

    def init(params: Any) -> Any:
        _refuse_map_params(params)
        params = _widened(params)
        state = optimizer.init(params)
        large = {
            i
            for i, leaf in enumerate(jax.tree.leaves(state))
            if is_float_array(leaf) and leaf.ndim and leaf.size >= min_size
        }
        kept = set() if pattern is None else _matching(pattern, state)
        chosen = find_moments(optimizer, params, state, large - kept)
        positions = itertools.count()

        def start(node: Any) -> Any:
            return Moment.start(node) if next(positions) in chosen else node

        return jax.tree.map(start, state, is_leaf=_is_boxed_array)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        floats = jax.tree.map(_restored, state, is_leaf=is_moment)
        updates, floats = optimizer.update(
            _widened(updates), floats, _widened(params), **extra_args
        )
        streams = itertools.count(1)

        def store(old: Any, new: Any) -> Any:
            return old.replaced(new, next(streams)) if is_moment(old) else new

        # An optimizer may fill in a None at its first step.
        return updates, jax.tree.map(
            store, state, floats, is_leaf=lambda node: node is None or is_moment(node)
        )

    # By its type, optax knows whether to pass extra arguments.
    if getattr(optimizer, "_fields", None) == Optimizer._fields:
        return type(optimizer)(init, update)
    return Optimizer(init, update)


def _refuse_map_params(params: Any) -> None:
    """It calls `init` with a stand-in, to see where the state follows the parameters."""
    if type(params).__name__ == "_ParamsPlaceholder":
        raise TypeError(
            "`optax.tree.map_params` takes one array for each parameter, but a moment of "
            "`compress_state` has three. Give it the inner optimizer and that one's state, as from "
            "`jax.eval_shape(inner.init, params)`. `jaxquant.partition_specs(state, specs)` "
            "extends the resulting specs to the compressed state."
        )


def _check_pattern(keep: Any) -> re.Pattern[str] | None:
    if keep is None:
        return None
    message = f"`keep` must be a regular expression or None, but is {keep!r}."
    if not isinstance(keep, str):
        raise TypeError(message)
    try:
        return re.compile(keep)
    except re.error as error:
        raise ValueError(message) from error


def _matching(pattern: re.Pattern[str], state: Any) -> set[int]:
    paths = list(map(path_of, leaf_keys(state)))
    if not (found := {i for i, path in enumerate(paths) if pattern.search(path)}):
        raise ValueError(
            f"`keep` is {pattern.pattern!r}, which is in none of the state's paths: "
            f"{listed(paths)}."
        )
    return found


def _widened(tree: Any) -> Any:
    """In bfloat16, `0.999 * nu` is `nu`."""

    def widen(leaf: Any) -> Any:
        return leaf.astype(jnp.float32) if is_float_array(leaf) and leaf.itemsize < 4 else leaf

    return jax.tree.map(widen, tree)


def _is_boxed_array(node: Any) -> bool:
    """Flax puts back only arrays into a box, so the box goes inside the `Moment`."""
    return is_float_array(unboxed(node))


def _restored(node: Any) -> Any:
    return node.dequantize() if is_moment(node) else node
