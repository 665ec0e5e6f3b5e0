"""`quantized`."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from jaxquant._arguments.paths import is_leaf, is_quantized
from jaxquant._interpret.call import Call, check_function
from jaxquant._interpret.changes import carry_back
from jaxquant._interpret.interpreter import Interpreter, Use
from jaxquant._interpret.patterns.matching import Matching
from jaxquant._ops.products.activations import check_activations, in_model
from jaxquant._types.scheme import SchemeLike
from jaxquant._types.suspect import warn

_MOST_SHOWN = 5


def quantized(
    fn: Callable[..., Any], *, activations: SchemeLike | None = None, strict: bool = False
) -> Callable[..., Any]:
    """Makes `fn` take `QArray`s wherever it takes float arrays.

    A `QArray` stays packed through transposes, slices, loops and the like, until a product, a
    convolution or a gather takes it. Any other operation gets its dequantized values. One that is
    only updated, as a KV cache is, comes back as a `QArray`. On a CPU, attention is fused too. `fn`
    is traced at each call, so put `jax.jit` around the result.

    What `fn` changes in its arguments is changed in the caller's. Derivatives may be taken inside
    or outside, and pass straight through the rounding of activations and of writes to a cache.

    Args:
      fn: Any function that JAX can trace. If it is a pytree, it may hold `QArray`s too.
      activations: As in `quantize_model`, for weights to which that gave no setting.
      strict: Raise a ValueError if a `QArray` is dequantized, other than by a lookup of rows.

    Returns:
      A function with the arguments and the results of `fn`.

    Example:
      >>> def model(weights, x):
      ...     return jnp.tanh(jnp.einsum("bi,oi->bo", x, weights))
      >>> small = jq.quantize(jnp.ones((3, 64)), "mxfp4")
      >>> jax.jit(jq.quantized(model, strict=True))(small, jnp.ones((1, 64))).tolist()
      [[1.0, 1.0, 1.0]]
    """
    check_function(fn)
    handler = Matching(in_model(check_activations(activations)))

    def run(*args: Any, **kwargs: Any) -> Any:
        call, interpreter = Call(fn, *args, **kwargs), Interpreter(handler)
        if not any(map(is_quantized, call.leaves)):
            if strict or activations is not None:
                warn(
                    "No argument holds a QArray, so `activations` and `strict` do nothing. A "
                    "QArray that the function closes over is not seen."
                )
            return fn(*args, **kwargs)
        result, changes = call.trace().evaluate(interpreter, call.tracked())
        if strict:
            _refuse([use for use in interpreter.uses if use.kind == "dequantized"])
        carry_back(call.tree, changes)
        return result

    # Equinox takes a wrapper of one of its modules for a mistake.
    return update_wrapper(run, fn, updated=()) if is_leaf(fn) else run


def _refuse(uses: list[Use]) -> None:
    if not uses:
        return
    lines = [f"  {use.leaf.path!r} at {use.primitive}: {use.reason}" for use in uses[:_MOST_SHOWN]]
    raise ValueError(
        "\n".join(
            [
                "`strict` is set, but these QArrays would be dequantized:",
                *lines,
                f"That is {len(lines)} of {len(uses)} such uses. `jaxquant.explain` shows all.",
            ]
        )
    )
