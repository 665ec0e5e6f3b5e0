"""Which arguments of a call hold the weights to train."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxquant._arguments.paths import Keys, is_quantized, leaves_with_keys, path_of
from jaxquant._interpret.float_weight import FloatWeight
from jaxquant._interpret.tracing import ARRAYS, Call
from jaxquant._interpret.weight import long_axes
from jaxquant._types.checks import check_integer
from jaxquant._types.names import FLOAT_NAMES

# The first key of a leaf of a `Call`.
_FUNCTION, _POSITIONAL, _KEYWORD = range(3)


def check_argnums(argnums: Any) -> tuple[int, ...] | None:
    if argnums is None:
        return None
    numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
    return tuple(check_integer("argnums", number, minimum=0) for number in numbers)


def with_float_weights(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Any, argnums: Sequence[int] | None
) -> Call:
    """The call, with a `FloatWeight` for each array of those arguments.

    Paths start with the argument's number only if there are several.
    """
    if argnums and max(argnums) >= len(args):
        raise ValueError(f"`argnums` is {argnums}, but there are {len(args)} positional arguments.")
    fn, opened, kwargs = _opened(fn, args, kwargs)
    call = Call(fn, *opened, **kwargs)
    numbered: list[Keys] = [
        (_POSITIONAL, len(opened) - len(args) + number) for number in argnums or ()
    ]
    holders = numbered or [_first_holder(call)]

    def marked(keys: Keys, x: Any) -> Any:
        if _argument(keys) not in holders or not isinstance(x, ARRAYS):
            return x
        path = path_of(keys[len(_argument(keys)) - (len(holders) > 1) :])
        return FloatWeight(x, (path,) if _is_matrix(x) else ())  # type: ignore[arg-type]

    return call.with_leaves(list(map(marked, call.keys, call.leaves)))


def _opened(fn: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Sequence[Any], Any]:
    """The same call, with what a partial application or a method holds among its arguments."""
    if isinstance(fn, partial):
        return _opened(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and any(_is_matrix(x) for _, x in leaves_with_keys(fn.__self__)):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _first_holder(call: Call) -> Keys:
    pairs = zip(call.keys, call.leaves, strict=True)
    counts = Counter(_argument(keys) for keys, x in pairs if _is_matrix(x))
    first, *others = counts or [(_FUNCTION,)]
    # Keywords have no order, and a lone array before a tree is more likely a batch.
    is_lone = first in call.keys and any(counts[other] > 1 for other in others)
    if others and (first[0] == _KEYWORD or is_lone):
        raise ValueError(
            "Several arguments hold float matrices, and it is not clear which are the weights. "
            "Pass those by position, and name them in `argnums`."
        )
    return first


def _argument(keys: Keys) -> Keys:
    return keys[: 1 if keys[0] == _FUNCTION else 2]


def _is_matrix(x: Any) -> bool:
    holds_floats = is_quantized(x) or (isinstance(x, ARRAYS) and x.dtype.name in FLOAT_NAMES)
    return holds_floats and len(long_axes(x.shape)) > 1
