"""A function that calls `dot_product_attention` itself, and was traced with float caches."""

from typing import Any

import jax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.tracked import Tracked, Value, has_axes
from jaxquant._ops.attention.attend import attend_again


@rule("jaxquant_attention")
def _attention(site: Site, *values: Value, call: Any) -> list[jax.Array]:
    places = call.operands(range(len(values)))
    packed: dict[int, Any] = {i: values[i] for i in (places.key, places.value)}
    packed = {i: x for i, x in packed.items() if is_cache(x)}
    reason = "attention takes only keys and values packed, without an adapter or activations"
    arrays = [
        as_it_lies(packed[i]) if i in packed else site.dequantized(x, reason)
        for i, x in enumerate(values)
    ]
    results, backend = attend_again(call.plan, call.operands(arrays))
    sides = (places.key, call.plan.axes.key, "ds"), (places.value, call.plan.axes.value, "se")
    for i, letters, contracting_and_free in sides:
        if x := packed.get(i):
            # `vmap` adds leading axes, which have no letters.
            axes = ([letters.index(letter) - len(letters)] for letter in contracting_and_free)
            site.report(x, "product", f"attention on {backend}", None, *axes)
    return results


def is_cache(x: Any) -> bool:
    """Whether attention may read its codes, as it says nothing of how a layer takes its input."""
    if not has_axes(x) or not x.is_packed or x.adapter:
        return False
    return x.array._input.is_plain or (x.array._input.rotated and x.is_altered)


def as_it_lies(x: Tracked) -> tuple[Any, list[jax.Array]]:
    """A `QArray`, and an index for its first axis if it is a stack with `x` for a layer."""
    if x.rows is not None and x.rows.size == 1 and x.found is None:
        return x.array, [x.rows.reshape(())]
    return x.gathered().array, []
