"""Callable leaves are left out of a file. That loses data if they hold arrays."""

import functools
import gc
import inspect
import logging
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax

from jaxquant._types.suspect import warn

# From these, the whole program can be reached.
_GLOBAL = type | ModuleType | FrameType | logging.Logger


def check_can_be_omitted(name: str, leaf: Any) -> None:
    if not holds_arrays(leaf):
        return
    if is_function(leaf):
        # They may well be constants, which the function of `like` has too.
        warn(
            f"The function at {name!r} holds arrays, which are not saved. If they are "
            f"weights, make them leaves, as `jax.tree_util.Partial` does with its arguments."
        )
        return
    raise TypeError(
        f"A {type(leaf).__name__} in `tree` holds arrays but is no pytree, so they cannot be "
        f"saved. Register the class, for example with `jax.tree_util.register_dataclass`."
    )


def is_function(leaf: Any) -> bool:
    inner = inspect.unwrap(leaf)
    return inspect.isroutine(inner) or isinstance(inner, functools.partial)


def holds_arrays(value: Any) -> bool:
    """Whether an array can be reached through attributes, containers and closures."""
    waiting, seen = [value], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _GLOBAL):
            continue
        if _is_array(value):
            return True
        seen[id(value)] = value
        waiting.extend(_held_by(value))
    return False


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
