"""Rules such as `{"blocks/up[3]": None}`, which keep one layer of a stack in floats."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import listed
from jaxquant._ptq.matrices import Roles, as_matrices, from_matrices
from jaxquant._ptq.model import Model
from jaxquant._ptq.rules import LAYER, Rule
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray


def split_layer_rules(
    model: Model, roles: Mapping[int, Roles], rules: Sequence[Rule]
) -> tuple[list[Rule], dict[int, list[int]]]:
    """The rules for whole arrays, and the layers that the others name in each stack."""
    paths = [
        (key, path or "params") for key, (path, _) in zip(model.keys, model.leaves, strict=True)
    ]
    others, layers = [], defaultdict(set)
    for rule in rules:
        # To a glob, the brackets are a set of characters. That reading comes first.
        found = None if any(rule.covers(p) for _, p in paths) else LAYER.fullmatch(rule.pattern)
        keys = {k for k, p in paths if found and k in roles and Rule(found[1], None).covers(p)}
        if not (found and keys):
            others.append(rule)
            continue
        if rule.scheme is not None:
            raise ValueError(
                f"The layers of a stack share one scheme, so the rule for {rule.pattern!r} can "
                f"only be None, for floats."
            )
        index = [int(part) for part in found[2].split(",")]
        for key in keys:
            stack = [n for n in roles[key].as_matrices(model.array(key).shape)[:-2] if n > 1]
            if len(index) != len(stack) or np.greater_equal(index, stack).any():
                raise ValueError(
                    f"The pattern {rule.pattern!r} of `weights` names no layer of "
                    f"{model.path(key)!r}, whose stack has the shape {tuple(stack)}."
                )
            layers[key].add(int(np.ravel_multi_index(index, stack)))
    return others, {key: sorted(layers[key]) for key in sorted(layers)}


@partial(jax.jit, static_argnums=(2, 3))
def with_float_layers(q: QArray, x: Any, roles: Roles, layers: tuple[int, ...]) -> PartlyQuantized:
    """`q` is `x` as `quantize_weight` stores it, with the stack's axes first."""
    *stack, outputs, inputs = roles.as_matrices(x.shape)
    where = np.equal.outer(layers, np.arange(np.prod(stack)))
    is_float = where.any(0).reshape(*stack, *[1] * (x.ndim - len(stack)))
    cleared = jax.tree.map(
        lambda leaf: jnp.where(is_float, np.zeros((), leaf.dtype), leaf),
        {"data": q.data, "scale": q.scale, "zero_point": q.zero_point},
    )
    one = tuple(1 if axis in roles.stack else n for axis, n in enumerate(x.shape))
    each = tuple(n if axis in roles.stack else 1 for axis, n in enumerate(x.shape))
    matrices = as_matrices(x, roles).reshape(-1, outputs, inputs)
    floats = jnp.stack([from_matrices(matrices[layer], one, roles) for layer in layers])
    return PartlyQuantized(
        dataclasses.replace(q, **cleared), jnp.asarray(where.reshape(-1, *each)), floats
    )


def bytes_of_float_layers(
    model: Model, roles: Mapping[int, Roles], layers: Mapping[int, Any]
) -> int:
    total = 0
    for key, own in layers.items():
        x = model.array(key)
        count = int(np.prod(roles[key].as_matrices(x.shape)[:-2]))
        total += len(own) * (count + x.size // count * x.dtype.itemsize)
    return total


def refuse_partly_quantized(leaves: Sequence[tuple[str, Any]], what: str) -> None:
    if paths := [path for path, x in leaves if isinstance(x, PartlyQuantized)]:
        raise ValueError(
            f"The weights at {listed(paths)} have float layers or rows beside their codes, and so "
            f"cannot take {what}. Quantize them whole, or put their `dequantize_tree` there."
        )
