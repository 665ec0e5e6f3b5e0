"""Which arrays of a model were changed by quantizing it, and by how much."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import is_adapted, is_qarray, is_quantized, listed
from jaxquant._arguments.ties import identity, with_leaves_and_ties
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.moves.low_rank import merged
from jaxquant._ptq.matrices import Roles, as_matrices
from jaxquant._ptq.model import Model
from jaxquant._ptq.rules import holds_floats
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._types.groups import Shape
from jaxquant._types.partly_quantized import has_float_layers
from jaxquant._types.stand_in import StandIn


class Change(NamedTuple):
    """One array. Unless it has `roles`, it counts as a single matrix with one input."""

    path: str
    before: Any
    after: Any  # A QArray, or floats.
    stored: Any  # What the tree holds, which may have an adapter.
    roles: Roles | None
    is_used: bool
    signal: np.ndarray  # The sum of the squares of each matrix.
    noise: np.ndarray  # That of the squared errors, for each matrix and each of its inputs.

    @property
    def stack_shape(self) -> Shape:
        """One number for each matrix, in a shape that broadcasts against the array."""
        stack = self.roles.stack if self.roles else ()
        return tuple(n if axis in stack else 1 for axis, n in enumerate(self.before.shape))


def aligned(params: Any, quantized_params: Any) -> Any:
    """`params`, checked against the other tree, and tied only where that is tied too."""
    before, after = leaves_with_paths(params), leaves_with_paths(quantized_params)
    if packed := [path for path, x in before if is_quantized(x)]:
        raise TypeError(
            f"`params` must be the float model, but holds QArrays at {listed(packed)}. To compare "
            f"two quantized models, pass `jaxquant.dequantize_tree(params)`."
        )
    _check_paths([path for path, _ in before], [path for path, _ in after])
    versions: dict[Any, dict[Any, Any]] = {}
    leaves = []
    for (path, x), (_, new) in zip(before, after, strict=True):
        if holds_floats(x):
            _check_like(path, x, new)
            own = versions.setdefault(identity(x), {identity(new): x})
            if identity(new) not in own:
                own[identity(new)] = x.copy()
            x = own[identity(new)]
        leaves.append(x)
    is_untied = any(len(own) > 1 for own in versions.values())
    return with_leaves_and_ties(params, leaves) if is_untied else params


def find_changes(model: Model, quantized: Model, roles: Mapping[int, Roles]) -> dict[int, Change]:
    """Float arrays that differ count too, such as gains that were tuned."""
    pairs = {key: (model.array(key), _plain(quantized, key)) for key in model.arrays}
    pairs = {key: pair for key, pair in pairs.items() if _differ(*pair)}
    if not pairs:
        raise ValueError("`quantized_params` stands for the very floats of `params`.")
    matrices, uses = model.matrices, model.matrix_uses
    changes = {}
    for key, pair in pairs.items():
        sums = (np.asarray(x, np.float64) for x in _sums(*pair, roles.get(key)))
        is_used = key in uses or key not in matrices
        path, stored = quantized.leaves[key]
        changes[key] = Change(path, *pair, stored, roles.get(key), is_used, *sums)
    return changes


def base_of(stored: Any) -> Any:
    """The `QArray` or the floats, without any adapter."""
    return stored.base if isinstance(stored, StandIn) else stored


def _plain(quantized: Model, key: int) -> Any:
    """A leaf as a `QArray` or as floats."""
    # In the call, each place of a tied weight has its adapter's factors.
    leaf = quantized.call.leaves[min(quantized.keys_in_call) + key]
    is_sum = has_float_layers(leaf) or (is_adapted(leaf) and leaf.up is not None)
    return merged(leaf, jnp.float32) if is_sum else base_of(leaf)


def error_of(before: jax.Array, after: Any) -> jax.Array:
    """In float32. An infinity that stays, as in a mask, has none."""
    values = dequantize(after, jnp.float32) if is_qarray(after) else after.astype(jnp.float32)
    before = before.astype(jnp.float32)
    return jnp.where(values == before, 0, values - before)


@partial(jax.jit, static_argnums=2)
def _sums(before: jax.Array, after: Any, roles: Roles | None) -> tuple[jax.Array, jax.Array]:
    def by_input(x: jax.Array) -> jax.Array:
        x = as_matrices(x, roles) if roles else x.reshape(-1, 1)
        return jnp.square(x).sum(-2).reshape(-1, x.shape[-1])

    finite = jnp.where(jnp.isfinite(before), before.astype(jnp.float32), 0)
    return by_input(finite).sum(1), by_input(error_of(before, after))


def _differ(before: Any, after: Any) -> bool:
    if before is after or not holds_floats(before) or not before.size:
        return False
    if is_qarray(after):
        return True
    before, after = (np.asarray(x, np.float32) for x in (before, after))
    return not np.array_equal(before, after, equal_nan=True)


def _check_paths(before: list[str], after: list[str]) -> None:
    if before != after:
        lacking, extra = sorted({*before} - {*after}), sorted({*after} - {*before})
        raise ValueError(
            f"`quantized_params` must have the paths of `params`, in their order. It lacks "
            f"{listed(lacking)}, and adds {listed(extra)}."
        )


def _check_like(path: str, before: Any, after: Any) -> None:
    after = base_of(after)
    if not holds_floats(after) or after.shape != before.shape:
        found = f"the shape {after.shape}" if holds_floats(after) else "no floats"
        raise ValueError(
            f"At {path!r}, `params` has floats of the shape {before.shape}, but "
            f"`quantized_params` has {found}."
        )
