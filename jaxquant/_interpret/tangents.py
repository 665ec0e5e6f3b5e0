"""Derivatives that the codes cannot carry. They are traced on floats, and run on the weights."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxquant._interpret.interpreter import Interpreter
from jaxquant._interpret.tracked import Tracked, Value, values_of
from jaxquant._ops.moves.lost_tangent import lost_tangent


def through_writes(interpreter: Interpreter, closed: Any, arguments: Sequence[Any]) -> list[Value]:
    """`interpreter.evaluate`, with derivatives that pass straight through writes to weights."""
    results = interpreter.evaluate(closed, *arguments)
    written = {use.leaf for use in interpreter.uses if use.kind == "update"}
    if not written:
        return results

    def is_cache(y: Any) -> bool:
        return isinstance(y, Tracked) and any(leaf in written for leaf, _ in y.origins)

    def settled(y: Any) -> Value:
        return y.gathered() if y.is_whole else interpreter.returned(y)

    results = [settled(y) if is_cache(y) else y for y in results]
    moving = {i: y for i, y in enumerate(results) if is_cache(y) or _is_float(y)}
    values = [*closed.consts, *arguments]
    # Its derivative runs the function a second time.
    is_repeatable = not any(isinstance(value, jax.Ref) for value in values) and not any(
        "IOEffect" in type(effect).__name__ for effect in closed.effects
    )

    def on_floats(*floats: jax.Array) -> list[jax.Array]:
        count = len(closed.consts)
        outputs = jax.core.eval_jaxpr(closed.jaxpr, floats[:count], *floats[count:])
        return [outputs[i] for i in moving]

    @jax.custom_jvp
    def tied(ys: list[Value], values: Sequence[Any]) -> list[Value]:
        return ys

    @partial(tied.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        if not is_repeatable:
            raise TypeError(
                "The function writes into a QArray and has side effects, so its derivative must be "
                "taken inside `quantized`."
            )
        ys, values = primals
        d_ys = result_tangents(interpreter, on_floats, values, tangents[1])
        return tied(ys, values), list(map(_tangent_like, ys, d_ys))

    arrays = [value for value in values if not isinstance(value, jax.Ref)]
    moving = dict(zip(moving, tied(list(moving.values()), arrays), strict=True))
    return [moving.get(i, y) for i, y in enumerate(results)]


def result_tangents(
    interpreter: Interpreter,
    function: Callable[..., Sequence[jax.Array]],
    values: Sequence[Value],
    tangents: Sequence[Any],
) -> list[jax.Array]:
    """Those of `function`, which takes floats in place of weights. Tangents may be symbolic."""
    moved = {
        i: _value_tangent(value, tangent)
        for i, (value, tangent) in enumerate(zip(values, tangents, strict=True))
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
    }

    def derivative(floats: list[jax.Array], tangents: dict[int, jax.Array]) -> Any:
        def call(varied: dict[int, jax.Array]) -> Sequence[jax.Array]:
            return function(*(varied.get(i, x) for i, x in enumerate(floats)))

        return jax.jvp(call, ({i: floats[i] for i in tangents},), (tangents,))[1]

    floats = [jax.eval_shape(Tracked.values, v) if isinstance(v, Tracked) else v for v in values]
    jaxpr = jax.make_jaxpr(derivative)(floats, moved)
    own = Interpreter(interpreter.handler, within=interpreter.within)
    results = through_writes(own, jaxpr, [*values, *moved.values()])
    return list(map(values_of, results))


def _is_float(y: Any) -> bool:
    return not isinstance(y, Tracked) and jnp.issubdtype(jax.typeof(y).dtype, jnp.inexact)


def _zero_like(leaf: Any) -> Any:
    is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jnp.zeros_like(leaf) if is_float else np.zeros(leaf.shape, jax.float0)


def _value_tangent(value: Value, tangent: Any) -> jax.Array:
    """That of a weight's values, from those of its scales."""
    if not isinstance(value, Tracked):
        return tangent
    tangent = jax.tree.map(
        lambda leaf, d: _zero_like(leaf) if isinstance(d, SymbolicZero) else d, value, tangent
    )
    return jax.jvp(Tracked.values, (value,), (tangent,))[1]


def _tangent_like(y: Value, d_values: jax.Array) -> Any:
    """A weight that is returned has no place for the tangent of its values."""
    if not isinstance(y, Tracked):
        return d_values
    zero = jax.tree.map(_zero_like, y)
    scale = lost_tangent(y.array.scale, d_values)
    return zero.replace(array=dataclasses.replace(zero.array, scale=scale))
