"""Flax NNX keeps each weight in a `Variable`, and its optimizer takes only arrays for their values.

So a quantizer does not go into the `Variable`. It takes its place, and has one around each leaf.
"""

from typing import Any

import jax

from jaxquant._arguments.paths import children, is_variable, unboxed, with_children


def with_variables(quantizer: Any, variable: Any) -> Any:
    """Only the first leaf has the weight's shape, so only it keeps metadata such as a sharding."""
    (first, *others), structure = jax.tree.flatten(quantizer)
    leaves = [with_children(variable, [first]), *map(type(variable), others)]
    return jax.tree.unflatten(structure, leaves)


def without_variables(quantizer: Any) -> Any:
    return jax.tree.map(unboxed, quantizer, is_leaf=is_variable)


def as_the_weight_was(result: Any, quantizer: Any) -> Any:
    """`result`, in the weight's `Variable` if it had one."""
    _, first = children(quantizer)[0]
    return with_children(first, [result]) if is_variable(first) else result
