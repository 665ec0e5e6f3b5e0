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
    packed = {i: x for i, x in packed.items() if _is_plainly_packed(x)}
    reason = "attention takes only keys and values packed, without an adapter or a rotation"
    arrays = [
        _in_place(packed[i]) if i in packed else site.dequantized(x, reason)
        for i, x in enumerate(values)
    ]
    results, backend = attend_again(call.plan, call.operands(arrays))
    for x in packed.values():
        site.report(x, "product", f"attention on {backend}")
    return results


def _is_plainly_packed(x: Any) -> bool:
    return has_axes(x) and x.is_packed and not x.adapter and x.array._input.is_plain


def _in_place(x: Tracked) -> Any:
    """A `QArray`, or a stack of them and the index of one."""
    if x.rows is not None and x.rows.size == 1 and x.found is None:
        return x.array, x.rows.reshape(())
    return x.gathered().array
