"""Objects that are no pytrees. Nothing can take arrays out of them, or put values in."""

import gc
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax

from jaxquant._arguments.paths import is_quantized

_OPAQUE = type, ModuleType, FrameType, CodeType, jax.Array, jax.Ref, jax.core.Tracer
# By the package and the name of a base class.
_ADVICE = {
    ("keras", "Layer"): "`jaxquant.keras.quantize(model, example)` takes a Keras model.",
    ("torch", "Module"): (
        "JAX cannot trace it. `torchax.extract_jax` gives its parameters and a JAX function, and "
        "`jaxquant.quantize_tree` takes its `state_dict()` as it is."
    ),
}


def refuse_foreign_models(leaves: Iterable[Any]) -> None:
    for leaf in leaves:
        for base in type(leaf).__mro__:
            if advice := _ADVICE.get((base.__module__.partition(".")[0], base.__name__)):
                raise TypeError(f"A {type(leaf).__name__} is no pytree of arrays. {advice}")


def hidden_qarrays(leaves: Iterable[Any]) -> str:
    """What to do about `QArray`s that tracing cannot see, as an addition to a note."""
    holder = _holder((leaf for leaf in leaves if not is_quantized(leaf)), is_quantized)
    if holder is None:
        return ""
    if isinstance(holder, FunctionType):
        return " It closes over some. Pass them as an argument."
    return (
        f" A {type(holder).__name__} holds some, but is no pytree. Pass them in a dict, or "
        f"register its class with `jax.tree_util.register_pytree_node`."
    )


def holder_of_tracers(objects: Iterable[Any], stand_ins: Sequence[Any]) -> Any:
    """The first of `objects` that holds a tracer of the trace of `stand_ins`, or None."""
    # Those of outer traces may be passed on.
    traces = {id(x._trace) for x in stand_ins}
    return _holder(objects, lambda x: isinstance(x, jax.core.Tracer) and id(x._trace) in traces)


def _holder(objects: Iterable[Any], is_sought: Callable[[Any], bool]) -> Any:
    seen: set[int] = set()
    for holder in objects:
        pending = [holder]
        while pending:
            if id(part := pending.pop()) in seen:
                continue
            seen.add(id(part))
            if is_sought(part):
                return holder
            pending += _held_by(part)
    return None


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, FunctionType):
        return [part.__closure__, part.__defaults__]  # Its globals would lead everywhere.
    return [] if issubclass(type(part), _OPAQUE) else gc.get_referents(part)
