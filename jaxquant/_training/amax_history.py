"""`AmaxHistory`: the state of delayed scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._training.find_weights import check_argnums
from jaxquant._training.recipe import RecipeLike, as_recipe
from jaxquant._training.swap import OPERANDS, Swapper
from jaxquant._training.tally import largest
from jaxquant._types.checks import check_integer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AmaxHistory:
    """The largest magnitudes that each operand had in the last steps. An immutable pytree.

    With it, an operand that has one scale takes that from the window's maximum, and larger values
    saturate. A gradient's maximum is only known on the way back. So the new maxima come out as the
    derivative by the history, in a form that only `update` reads. In a sum or a mean of such
    derivatives, as over micro-batches, it finds a bound a little above the maxima.

    Attributes:
      maxima: (products, 6, window), with the operands in the order of a `Recipe`, newest first.
      paths: The weight of each product. Each step of a `scan` is a product of its own.

    >>> loss = lambda w, x: jnp.sum(x @ w)
    >>> w, x = jnp.ones((2, 2)), jnp.array([[3.0, 1.0]])
    >>> history = jq.AmaxHistory.start(loss, "fp8", w, x, window=2)
    >>> delayed = lambda w, history: jq.fake_quantized(loss, "fp8", history=history)(w, x)
    >>> gradient, seen = jax.grad(delayed, (0, 1))(w, history)
    >>> history.update(seen).maxima[0, 0].tolist()
    [3.0, 0.0]
    """

    maxima: jax.Array
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def start(
        fn: Callable[..., Any],
        recipe: RecipeLike,
        *example_args: Any,
        window: int = 16,
        argnums: int | Sequence[int] | None = None,
    ) -> AmaxHistory:
        """An empty history for `fake_quantized(fn, recipe)`. It only traces `fn(*example_args)`."""
        window = check_integer("window", window, minimum=1)
        swapper = Swapper(as_recipe(recipe), jax.random.key(0), None)
        swapper.trace(fn, example_args, check_argnums(argnums))
        if not swapper.paths:
            raise ValueError(
                "A history serves schemes with one scale for a whole operand, such as those of "
                "'fp8' or `Scheme('int8')`, but this recipe gives no product any."
            )
        shape = len(swapper.paths), OPERANDS, window
        return AmaxHistory(jnp.zeros(shape, jnp.float32), tuple(swapper.paths))

    def update(self, seen: AmaxHistory) -> AmaxHistory:
        """The history after one more step. `seen` is that step's derivative by this history."""
        if not isinstance(seen, AmaxHistory):
            raise TypeError(
                f"`seen` must be the derivative by this history, but is a {type(seen).__name__}."
            )
        maxima = jnp.concatenate([largest(seen.maxima), self.maxima[..., :-1]], -1)
        return dataclasses.replace(self, maxima=maxima)
