"""Callable leaves are left out of a file, but not the arrays that they hold."""

import functools
import gc
import inspect
import logging
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax

from jaxquant._arguments.arrays import from_torch

# From these, the whole program can be reached.
_GLOBAL = type | ModuleType | FrameType | logging.Logger


def arrays_to_store(leaf: Any) -> list[Any]:
    """Those of a function may well be constants, which the function of `like` has too."""
    if not (arrays := arrays_held(leaf)) or is_function(leaf):
        return arrays
    raise TypeError(
        f"A {type(leaf).__name__} in `tree` holds arrays but is no pytree, so they cannot be "
        f"saved. Register the class, for example with `jax.tree_util.register_dataclass`."
    )


def is_function(leaf: Any) -> bool:
    inner = inspect.unwrap(leaf)
    return inspect.isroutine(inner) or isinstance(inner, functools.partial)


def arrays_held(value: Any) -> list[Any]:
    """Those that can be reached through attributes, containers and closures."""
    return [from_torch(held) for held in _reachable(value) if _is_array(held)]


def _reachable(value: Any) -> Iterator[Any]:
    waiting, seen = [value], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _GLOBAL):
            continue
        seen[id(value)] = value
        yield value
        if not _is_array(value):
            waiting.extend(reversed(_held_by(value)))


def _is_array(value: Any) -> bool:
    # NumPy and torch have the method. A mesh keeps its devices in an array of objects.
    is_numeric = hasattr(type(value), "__dlpack__") and getattr(value, "dtype", None) != "O"
    return is_numeric or isinstance(value, jax.Array)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    # Not the caches of `jax.jit` and its like.
    if inspect.getattr_static(value, "__wrapped__", None) is not None:
        return [getattr(value, "__dict__", None), value.__wrapped__]
    return gc.get_referents(value)
