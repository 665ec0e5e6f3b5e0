"""Finds tracers in objects that are no pytrees, where nothing can put their values."""

import gc
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax

_OPAQUE = type, ModuleType, FrameType, CodeType, jax.Array, jax.Ref


def holder_of_tracers(objects: Iterable[Any], stand_ins: Sequence[Any]) -> Any:
    """The first of `objects` that holds a tracer of the trace of `stand_ins`, or None."""
    # Those of outer traces may be passed on.
    traces = {id(x._trace) for x in stand_ins}
    seen: set[int] = set()
    for holder in objects:
        pending = [holder]
        while pending:
            if id(part := pending.pop()) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, jax.core.Tracer) and id(part._trace) in traces:
                return holder
            pending += _held_by(part)
    return None


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, FunctionType):
        return [part.__closure__, part.__defaults__]  # Its globals would lead everywhere.
    is_opaque = issubclass(type(part), (*_OPAQUE, jax.core.Tracer))
    return [] if is_opaque else gc.get_referents(part)
