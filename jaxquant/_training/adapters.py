"""`add_adapters` and `merge_adapters`."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.paths import (
    is_adapted,
    is_leaf,
    is_qarray,
    is_variable,
    unboxed,
    with_children,
)
from jaxquant._arguments.rounding import check_key
from jaxquant._arguments.ties import once_per_array, with_leaves_and_ties
from jaxquant._interpret.weight import long_axes
from jaxquant._ptq.rules import check_rules, winning_rules
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._types.adapted import Adapted
from jaxquant._types.checks import check_integer
from jaxquant._types.frozen import Frozen
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._views.low_rank import merged


def add_adapters(
    params: Any, rank: int | Mapping[str, int | None], key: jax.Array, *, alpha: float | None = None
) -> Any:
    """`params` with each `QArray` frozen, and a low-rank adapter beside it, as in QLoRA.

    `quantized(fn)` runs the result, at first with the values that it had. The `QArray`s are no
    leaves of it, so no gradient, filter or weight decay can reach them. Float arrays, such as
    gains, still are. Each new node has `.base`, and the float32 leaves `.down` and `.up`.

    Args:
      params: A tree with `QArray`s, from `quantize_model`, `load_checkpoint` or anywhere else.
      rank: The adapters' rank, or `{pattern: rank}` as for `quantize_tree`. A weight with the rank
        None, or that no pattern matches, is only frozen.
      key: For the start of `down`. `up` starts at zero.
      alpha: An adapter adds `alpha / rank * up @ down`. The default is the rank.

    >>> params = jq.add_adapters({"w": jq.quantize(jnp.ones((8, 64)), "nf4")}, 2, jax.random.key(0))
    >>> loss = jq.quantized(lambda params, x: jnp.sum(params["w"] @ x))
    >>> [leaf.shape for leaf in jax.tree.leaves(jax.grad(loss)(params, jnp.ones(64)))]
    [(2, 64), (8, 2)]
    """
    check_key(key)
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ValueError(f"`alpha` must be None or a positive Python number, but is {alpha!r}.")
    leaves = leaves_with_paths(params)
    if any(is_adapted(x) for _, x in leaves):
        raise ValueError("`params` has adapters already. Use `merge_adapters` on it first.")
    matrices = [(p, x if is_qarray(x) and len(long_axes(x.shape)) > 1 else None) for p, x in leaves]
    if all(x is None for _, x in matrices):
        raise ValueError("`params` holds no quantized matrix. `quantize_model` makes such a tree.")
    given = rank if isinstance(rank, Mapping) else {"*": check_integer("rank", rank, minimum=1)}
    rules = check_rules("rank", given, lambda n: check_integer("rank", n, minimum=1))
    ranks = {i: rule.scheme for i, rule in winning_rules("rank", rules, matrices).items()}
    counter = itertools.count()

    @once_per_array
    def adapted(node: Any, rank: int | None) -> Any:
        q, is_boxed = unboxed(node), is_variable(node)
        if rank is None:
            frozen = Adapted(None, None, 1.0, Frozen(q))
            return with_children(node, [frozen]) if is_boxed else frozen
        factors = _factors(q, rank, jax.random.fold_in(key, next(counter)))
        down, up = map(type(node), factors) if is_boxed else factors
        box = jax.tree.structure(node, is_leaf=is_qarray) if is_boxed else None
        return Adapted(down, up, 1.0 if alpha is None else float(alpha) / rank, Frozen(q), box)

    def is_replaced(node: Any) -> bool:
        return is_leaf(node) or (is_variable(node) and is_qarray(unboxed(node)))

    nodes = enumerate(jax.tree.leaves(params, is_leaf=is_replaced))
    results = [adapted(x, ranks.get(i)) if is_qarray(unboxed(x)) else x for i, x in nodes]
    return with_leaves_and_ties(params, results, is_leaf=is_replaced)


def merge_adapters(params: Any) -> Any:
    """`params` with each adapter added to its base, as a float array of the base's dtype.

    A weight that was only frozen is its `QArray` again. The sums stay float because rounding them
    to the base's own grid would undo each change of under half a step.

    >>> params = jq.add_adapters({"w": jq.quantize(jnp.ones((2, 2)), "int8")}, 1, jax.random.key(0))
    >>> jq.merge_adapters(params)["w"].tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """
    leaves = [x for _, x in leaves_with_paths(params)]
    if not any(map(is_adapted, leaves)):
        raise ValueError("`params` has no adapters. `add_adapters` makes them.")
    plain = once_per_array(lambda w: w.base if w.up is None else w._boxed(merged(w, w.dtype)))
    return with_leaves_and_ties(params, [plain(x) if is_adapted(x) else x for x in leaves])


def _factors(q: QArray, rank: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    stored = q._layout.stored_shape(q.data.shape)
    count = _stacked_axes(stored)
    stack, outputs, inputs = stored[:count], stored[count], stored[count + 1 :]
    reach = math.prod(inputs) ** -0.5
    down = jax.random.uniform(key, (*stack, rank, *inputs), jnp.float32, -reach, reach)
    return down, jnp.zeros((*stack, outputs, rank), jnp.float32)


def _stacked_axes(shape: Shape) -> int:
    """Layers and experts are fewer than their matrices' rows and columns, unlike filters."""

    def is_stack(count: int) -> bool:
        shorter = min(shape[count], math.prod(shape[count + 1 :]))
        return shorter > 1 and max(shape[:count], default=0) <= shorter

    return max(filter(is_stack, range(len(shape) - 1)), default=0)
