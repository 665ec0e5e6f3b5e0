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
    """Records each operand's largest magnitude over the last steps, for delayed scaling.

    It is an immutable pytree. With it, an operand that has one scale takes that from the window's
    maximum, and larger values saturate. A gradient's maximum is only known in the backward pass. So
    the new maxima come out as the derivative by the history, in a form that only `update` reads.

    Attributes:
      maxima: (products, 6, window), with the operands in the order of a `Recipe`, newest first.
      paths: The weight of each product. Each step of a `scan` is a product of its own.

    Example:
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
        """Makes an empty history for `fake_quantized(fn, recipe)`.

        Args:
          fn, recipe, argnums: As for `fake_quantized`.
          *example_args: The arguments of `fn`, which is only traced.
          window: How many steps to remember.

        Returns:
          A history of zeros. Under it, the first step takes each scale from its own operand.

        Example:
          >>> w, x = jnp.ones((2, 2)), jnp.ones((1, 2))
          >>> jq.AmaxHistory.start(lambda w, x: jnp.sum(x @ w), "fp8", w, x).maxima.shape
          (1, 6, 16)
        """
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
        """Adds one step's maxima, and drops the oldest.

        Args:
          seen: That step's derivative by this history. For a sum or a mean of derivatives, as over
            micro-batches, a bound a little above their maxima is recorded.

        Returns:
          The history for the next step.

        Example:
          >>> loss, w, x = lambda w, x: jnp.sum(x @ w), jnp.ones((2, 2)), jnp.full((1, 2), 3.0)
          >>> history = jq.AmaxHistory.start(loss, "fp8", w, x, window=2)
          >>> seen = jax.grad(lambda h: jq.fake_quantized(loss, "fp8", history=h)(w, x))(history)
          >>> float(history.update(seen).maxima.max())
          3.0
        """
        if not isinstance(seen, AmaxHistory):
            raise TypeError(
                f"`seen` must be the derivative by this history, but is a {type(seen).__name__}."
            )
        maxima = jnp.concatenate([largest(seen.maxima), self.maxima[..., :-1]], -1)
        return dataclasses.replace(self, maxima=maxima)
