"""Traces a function on floats that stand in for its `QArray`s, and evaluates it on those."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._arguments.arrays import from_torch
from jaxquant._arguments.paths import Keys, is_adapted, is_quantized, leaves_with_keys, path_of
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._interpret import rules as _rules  # noqa: F401
from jaxquant._interpret.changes import Changes, Original, Snapshot
from jaxquant._interpret.foreign import holder_of_tracers
from jaxquant._interpret.interpreter import Handler, Interpreter, Use
from jaxquant._interpret.labels import Labels
from jaxquant._interpret.tangents import through_writes
from jaxquant._interpret.tracked import Tracked, Value, long_axes
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.adapter import with_tied_factors
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.stand_in import StandIn

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct
# The first key of a leaf of a `Call`.
FUNCTION, POSITIONAL, KEYWORD = range(3)


class Call:
    """A function and its arguments. Their arrays are traced, and all else is passed on as it is."""

    def __init__(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        check_function(fn)
        # A module of Equinox or NNX is a function and a tree at once.
        self.tree = _as_tree(fn), args, kwargs
        self.keys, leaves = zip(*leaves_with_keys(self.tree), strict=True)
        self.leaves = with_tied_factors(self.keys, map(from_torch, leaves))

    @property
    def arrays(self) -> list[Any]:
        return _arrays(self.leaves)

    @property
    def positions(self) -> list[int]:
        """Those of the arrays among the leaves."""
        return [i for i, leaf in enumerate(self.leaves) if is_array(leaf)]

    def with_leaves(self, leaves: Iterable[Any]) -> Call:
        call = copy.copy(self)
        call.leaves = list(leaves)
        return call

    def with_arrays(self, arrays: Sequence[Any]) -> Call:
        return self.with_leaves(_replaced(self.leaves, arrays))

    def tracked(self, labels: Mapping[int, Labels] | None = None) -> list[Value]:
        """Its arrays, of which these are tracked: `QArray`s, and leaves that are given labels."""
        leaves, labels = list(self.leaves), labels or {}
        for i, path in paths_of(self, labels).items():
            leaves[i] = Tracked.of(leaves[i], i, path, labels.get(i))
        return _arrays(leaves)

    def trace(self) -> Traced:
        result: Any = None
        changes: Any = None

        def traced(*stand_ins: jax.Array) -> list[Any]:
            nonlocal result, changes
            result, changes = self._on_stand_ins(stand_ins)
            return _arrays(jax.tree.leaves((result, changes.values)))

        jaxpr = jax.make_jaxpr(traced)(*map(_stand_in, self.arrays))
        return Traced(jaxpr, result, changes, self.tree)

    def run(self, handler: Handler, labels: Mapping[int, Labels] | None = None) -> Any:
        """The result. What the function changes in its arguments is dropped."""
        return self.trace().evaluate(Interpreter(handler), self.tracked(labels))[0]

    def uses(self, handler: Handler) -> list[Use]:
        """Nothing is computed, so the arrays may be shapes alone."""
        interpreter = Interpreter(handler)

        def evaluate(arrays: list[Any]) -> None:
            call = self.with_arrays(arrays)
            call.trace().evaluate(interpreter, call.tracked())

        jax.eval_shape(evaluate, self.arrays)
        return list(interpreter.uses)

    def _on_stand_ins(self, stand_ins: Sequence[jax.Array]) -> tuple[Any, Changes]:
        boxed = map(_boxed, self.leaves, _replaced(self.leaves, stand_ins))
        fn, args, kwargs = tree = with_leaves_and_ties(self.tree, boxed, _always)
        snapshot = Snapshot(self.tree, tree)
        result = fn(*args, **kwargs)
        changes = snapshot.changes()
        # What the function itself keeps is its own affair, as under `jit`.
        arguments = [
            x for keys, x in zip(self.keys, self.leaves, strict=True) if keys[0] != FUNCTION
        ]
        if (holder := holder_of_tracers(_others(arguments), stand_ins)) is not None:
            raise TypeError(_leak("stores arrays in", holder))
        leaves, structure = jax.tree.flatten((result, changes.values))
        if (holder := holder_of_tracers([*_others(leaves), structure], stand_ins)) is not None:
            changes = changes._replace(refusal=_leak("returns arrays in", holder))
        return result, changes


class Traced(NamedTuple):
    """A call's jaxpr, which gives the arrays of its `result`, and then those of its `changes`."""

    jaxpr: Any
    result: Any
    changes: Changes
    tree: Any  # The function and its arguments.

    @property
    def result_count(self) -> int:
        return len(_arrays(jax.tree.leaves(self.result)))

    def evaluate(self, interpreter: Interpreter, arrays: Sequence[Value]) -> tuple[Any, Changes]:
        """The result, and what the function has changed. `carry_back` completes the call."""
        outputs = iter(through_writes(interpreter, self.jaxpr, arrays))
        originals = [leaf for _, leaf in leaves_with_keys(self.tree)] if self.changes.edits else []

        def returned(leaf: Any) -> Any:
            return interpreter.returned(next(outputs)) if is_array(leaf) else leaf

        def changed(leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf.part if isinstance(leaf, Original) else leaf
            # A framework's own transforms replace every array, though weights only pass through.
            if isinstance(y := next(outputs), Tracked) and y.is_unchanged:
                given = originals[y.origins[0].leaf.position]
                if given.dtype == y.dtype:
                    return given
            return interpreter.returned(y)

        result = jax.tree.map(returned, self.result)
        return result, self.changes._replace(values=jax.tree.map(changed, self.changes.values))


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but is a {type(fn).__name__}.")


def _as_tree(fn: Any) -> Any:
    """A partial application or a method shows what it holds, if that has `QArray`s."""
    if type(fn) is partial:
        opened = jax.tree_util.Partial(operator.call, _as_tree(fn.func), *fn.args, **fn.keywords)
    elif inspect.ismethod(fn):
        opened = jax.tree_util.Partial(fn.__func__, fn.__self__)
    else:
        return fn
    return opened if any(is_quantized(leaf) for _, leaf in leaves_with_keys(opened)) else fn


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, (*_ARRAYS, Tracked)) or is_quantized(leaf)


def is_matrix(x: Any) -> bool:
    """Whether it could be a weight: floats, packed or not, with two long axes or more."""
    holds_floats = is_quantized(x) or (isinstance(x, _ARRAYS) and x.dtype.name in FLOAT_NAMES)
    return holds_floats and len(long_axes(x.shape)) > 1


def argument_of(keys: Keys) -> Keys:
    """The keys of the argument that holds a leaf. The function counts as one."""
    return keys[: 1 if keys[0] == FUNCTION else 2]


def _arrays(leaves: Sequence[Any]) -> list[Any]:
    return list(filter(is_array, leaves))


def _others(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not (is_array(leaf) or isinstance(leaf, Original))]


def _leak(action: str, holder: Any) -> str:
    is_static = isinstance(holder, jax.tree_util.PyTreeDef)
    where = "a static field" if is_static else f"a {type(holder).__name__}, which is no pytree"
    return (
        f"The function {action} {where}, so they would stay tracers. Make them leaves of a "
        f"pytree, as under `jax.jit`: `jax.tree_util.register_pytree_node` does that for a class."
    )


def _replaced(leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    remaining = iter(arrays)
    return [next(remaining) if is_array(leaf) else leaf for leaf in leaves]


def _stand_in(array: Any) -> Any:
    # This has the sharding too.
    array = array.base if isinstance(array, StandIn) else array
    return jax.eval_shape(dequantize, array) if is_quantized(array) else array


def _boxed(leaf: Any, stand_in: Any) -> Any:
    return leaf._boxed(stand_in) if is_adapted(leaf) else stand_in


def _always(*_: Any) -> bool:
    return True


def paths_of(call: Call, others: Container[int] = ()) -> dict[int, str]:
    """Those of the `QArray`s, and of the leaves at some other positions.

    They start with the argument only if several arguments have any.
    """
    keys = {i: call.keys[i] for i, x in enumerate(call.leaves) if is_quantized(x) or i in others}
    named = {
        i: ("fn", *rest) if part == FUNCTION else tuple(rest) for i, (part, *rest) in keys.items()
    }
    is_alone = len({path[0] for path in named.values()}) == 1
    return {i: path_of(path[is_alone and len(path) > 1 :]) for i, path in named.items()}
