"""`fake_quantized`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

import jax

from jaxquant._arguments.paths import is_leaf
from jaxquant._arguments.rounding import check_key
from jaxquant._interpret.call import check_function
from jaxquant._training.amax_history import AmaxHistory
from jaxquant._training.find_weights import check_argnums
from jaxquant._training.recipe import RecipeLike, as_recipe
from jaxquant._training.swap import Swapper


def fake_quantized(
    fn: Callable[..., Any],
    recipe: RecipeLike,
    *,
    key: jax.Array | None = None,
    history: AmaxHistory | None = None,
    argnums: int | Sequence[int] | None = None,
) -> Callable[..., Any]:
    """Makes `fn` compute each product and convolution of its float weights in low precision.

    So are the two products of each gradient, for which the operands are kept as codes. No gradient
    is clipped away. NaN or ±inf in an operand make the whole product NaN. There is only the first
    derivative, in reverse mode. `fn` is traced at each call, so put `jax.jit` around the step.

    Args:
      fn: Any function that JAX can trace, such as a loss.
      recipe: A `Recipe`, the name of a preset, or rules on the weights' paths as for `Recipe`.
      key: For stochastic rounding, as in `"mxfp4"` and `"nvfp4"`. Pass a new one at each step.
      history: For delayed scaling.
      argnums: The arguments that hold the weights. By default one is found by its use, or an error
        asks for them. A module counts as an argument too, if `fn` is one or a method of one.

    Returns:
      A function with the arguments and the results of `fn`.

    Example:
      >>> def loss(params, x):
      ...     return jnp.sum(x @ params["w"])
      >>> params, x = {"w": jnp.ones((2, 2))}, jnp.array([[127.0, 0.4]])
      >>> jq.fake_quantized(loss, "int8")(params, x).tolist()
      254.0
      >>> jax.grad(jq.fake_quantized(loss, "mxfp4", key=jax.random.key(0)))(params, x)["w"].shape
      (2, 2)
    """
    check_function(fn)
    checked, argnums = as_recipe(recipe), check_argnums(argnums)
    operands = [o for r in (checked, *checked._rules.values()) if r for o in r._operands]
    is_stochastic = any(operand.rounding == "stochastic" for operand in operands)
    if is_stochastic and key is None:
        raise ValueError("This recipe rounds stochastically, so it needs a new `key` at each step.")
    key = check_key(key) if is_stochastic else None
    if not isinstance(history, AmaxHistory | None):
        raise TypeError(f"`history` must be an AmaxHistory, but is a {type(history).__name__}.")

    def run(*args: Any, **kwargs: Any) -> Any:
        swapper = Swapper(checked, key, None if history is None else history.maxima)
        result = swapper.run(fn, args, kwargs, argnums)
        if history is not None and history.paths != tuple(swapper.paths):
            raise ValueError(
                f"`history` was started for other products: {len(history.paths)} of them, where "
                f"this call has {len(swapper.paths)}. Start it with the same function and recipe."
            )
        return result

    # Equinox takes a wrapper of one of its modules for a mistake.
    return update_wrapper(run, fn, updated=()) if is_leaf(fn) else run
