"""`add_adapters` and `merge_adapters`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.nodes import read_whole
from jaxquant._arguments.paths import (
    is_adapted,
    is_leaf,
    is_qarray,
    is_variable,
    leaves_with_keys,
    unboxed,
    with_children,
)
from jaxquant._arguments.rounding import check_key
from jaxquant._arguments.ties import identity, once_per_array, with_leaves_and_ties
from jaxquant._interpret.quantized import quantized
from jaxquant._interpret.tracked import long_axes
from jaxquant._ops.moves.low_rank import merged
from jaxquant._ops.moves.sides import sides_of
from jaxquant._ops.moves.transpose import as_stored
from jaxquant._ptq.float_layers import refuse_partly_quantized
from jaxquant._ptq.rules import check_rules, holds_floats, winning_rules
from jaxquant._ptq.stacked_vectors import like_stacked_vectors
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._types.adapter import Adapted, Base, with_tied_factors
from jaxquant._types.checks import check_flag, check_integer
from jaxquant._types.extend import extends


def add_adapters(
    params: Any,
    rank: int | Mapping[str, int | None],
    key: jax.Array,
    *,
    alpha: float | None = None,
    freeze_rest: bool = False,
) -> Any:
    """Freezes each `QArray` of a tree and puts a low-rank adapter beside it, as in QLoRA.

    In a tree without `QArray`s it does that to the float matrices, as in LoRA. What is frozen is no
    leaf of the result, so no gradient, filter or weight decay can reach it. Ties are kept.

    Args:
      params: The weights, from `quantize_model`, `load_checkpoint` or anywhere else.
      rank: The adapters' rank, or `{pattern: rank}` as for `quantize_tree`. A weight with the rank
        None, or that no pattern matches, is only frozen. Among `QArray`s, a float matrix gets an
        adapter if its whole path is a key.
      key: For the start of `down`. `up` starts at zero.
      alpha: An adapter adds `alpha / rank * up @ down`. The default is the rank.
      freeze_rest: Freezes all other float arrays too, such as gains and biases, which otherwise
        stay leaves. Of Flax NNX's variables, it freezes only `Param`s.

    Returns:
      A tree for `quantized(fn)`, at first with the values of `params`. Each new node has `.base`,
      and the float32 leaves `.down` and `.up`.

    Example:
      >>> small = {"w": jq.quantize(jnp.ones((8, 64)), "nf4"), "bias": jnp.ones(8)}
      >>> params = jq.add_adapters(small, 2, jax.random.key(0), freeze_rest=True)
      >>> loss = jq.quantized(lambda params, x: jnp.sum(params["w"] @ x + params["bias"]))
      >>> [leaf.shape for leaf in jax.tree.leaves(jax.grad(loss)(params, jnp.ones(64)))]
      [(2, 64), (8, 2)]
    """
    check_key(key)
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ValueError(f"`alpha` must be None or a positive Python number, but is {alpha!r}.")
    leaves = leaves_with_paths(params := read_whole(params))
    if any(is_adapted(x) for _, x in leaves):
        raise ValueError("`params` has adapters already. Use `merge_adapters` on it first.")
    refuse_partly_quantized(leaves, "an adapter")
    given = rank if isinstance(rank, Mapping) else {"*": check_integer("rank", rank, minimum=1)}
    rules = check_rules("rank", given, lambda n: check_integer("rank", n, minimum=1))
    nodes = jax.tree.leaves(params, is_leaf=_is_array_or_box)
    has_float_base = not any(is_qarray(x) for _, x in leaves)
    vectors = like_stacked_vectors({path: x for path, x in leaves if holds_floats(x)})
    matrices = []
    for (path, x), node in zip(leaves, nodes, strict=True):
        is_vector = path in vectors or path.endswith("bias")  # With heads, a bias has two axes.
        may_be_float = (has_float_base and not is_vector) or bool(given.get(path))
        matrices.append((path, x if is_base(x, may_be_float) and not _is_state(node) else None))
    if all(x is None for _, x in matrices):
        kind = "matrix" if has_float_base else "quantized matrix"
        raise ValueError(f"`params` holds no {kind} to adapt.")
    winners = winning_rules("rank", rules, matrices)
    freezes_rest = check_flag("freeze_rest", freeze_rest)
    frozen = [
        i
        for i, (node, (_, matrix)) in enumerate(zip(nodes, matrices, strict=True))
        if is_qarray(unboxed(node))
        or matrix is not None
        or (freezes_rest and holds_floats(unboxed(node)) and not _is_state(node))
    ]
    results, count = list(nodes), 0
    for places in _places_of_weights(nodes, frozen):
        own = [winners[i] for i in places if i in winners]
        chosen = min(own, key=rules.index).scheme if own else None
        if chosen is None:
            new = list(map(once_per_array(_frozen), (nodes[i] for i in places)))
        else:
            scale = 1.0 if alpha is None else float(alpha) / chosen
            first = _adapted(nodes[places[0]], chosen, scale, jax.random.fold_in(key, count))
            new, count = _tied(first, leaves[places[0]][0], [nodes[i] for i in places]), count + 1
        for i, node in zip(places, new, strict=True):
            results[i] = node
    return with_leaves_and_ties(params, results, is_leaf=_is_array_or_box)


def merge_adapters(params: Any) -> Any:
    """Adds each adapter to its base.

    The sums stay float because rounding them to the base's own grid would undo each change of under
    half a step.

    Args:
      params: A tree from `add_adapters`.

    Returns:
      A tree of floats in the bases' dtypes, which the model takes as it is. A weight that was only
      frozen is dequantized too.

    Example:
      >>> small = {"w": jq.quantize(jnp.ones((2, 2)), "int8")}
      >>> jq.merge_adapters(jq.add_adapters(small, 1, jax.random.key(0)))["w"].tolist()
      [[1.0, 1.0], [1.0, 1.0]]
    """
    found = list(leaves_with_keys(params))
    if not any(is_adapted(x) for _, x in found):
        raise ValueError("`params` has no adapters. `add_adapters` makes them.")
    plain = once_per_array(lambda w: w._boxed(merged(w, w.dtype)))
    leaves = with_tied_factors(*zip(*found, strict=True))
    return with_leaves_and_ties(params, [plain(x) if is_adapted(x) else x for x in leaves])


@extends(Adapted)
class _Operators(Adapted):
    def __matmul__(self, other: Any) -> jax.Array:
        return quantized(operator.matmul)(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return quantized(operator.matmul)(other, self)


def is_base(x: Any, may_be_float: bool) -> bool:
    """Whether it can take an adapter."""
    return (is_qarray(x) or (may_be_float and holds_floats(x))) and len(long_axes(x.shape)) > 1


def _is_array_or_box(node: Any) -> bool:
    return is_leaf(node) or (is_variable(node) and is_leaf(unboxed(node)))


def _is_state(node: Any) -> bool:
    """Whether it is a float variable of NNX that the model may write, such as a `BatchStat`."""
    is_parameter = any(kind.__name__ == "Param" for kind in type(node).__mro__)
    return is_variable(node) and not is_parameter and not is_qarray(unboxed(node))


def _places_of_weights(nodes: list[Any], among: list[int]) -> list[list[int]]:
    """The positions at which each weight stands, transposed or not."""
    places = defaultdict(list)
    for i in among:
        places[identity(as_stored(nodes[i]) if is_qarray(nodes[i]) else nodes[i])].append(i)
    return list(places.values())


def _frozen(node: Any) -> Any:
    frozen = Adapted(None, None, 1.0, unboxed(node))
    return with_children(node, [frozen]) if is_variable(node) else frozen


def _adapted(node: Any, rank: int, scale: float, key: jax.Array) -> Adapted:
    q = unboxed(node)
    down, up = _factors(q, rank, key)
    if not is_variable(node):
        return Adapted(down, up, scale, q)
    box = jax.tree.structure(node, is_leaf=is_leaf)
    return Adapted(type(node)(down), type(node)(up), scale, q, box)


def _tied(first: Adapted, path: str, nodes: list[Any]) -> list[Adapted]:
    """Optimizers would train factors at two places apart, unless they are NNX's variables."""
    if len(nodes) == 1 or is_variable(nodes[0]):
        return [first] * len(nodes)
    others = [Adapted(None, None, first.scale, q, _tie=path) for q in nodes[1:]]
    return [dataclasses.replace(first, _tie=path), *others]


def _factors(q: Base, rank: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    stack, outputs, inputs = sides_of(q)
    reach = math.prod(inputs) ** -0.5
    down = jax.random.uniform(key, (*stack, rank, *inputs), jnp.float32, -reach, reach)
    return down, jnp.zeros((*stack, *outputs, rank), jnp.float32)
