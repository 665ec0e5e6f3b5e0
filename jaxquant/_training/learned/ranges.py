"""`update_ranges`: static ranges that follow the data, under `jit` too."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.nodes import map_nodes
from jaxquant._arguments.paths import Keys, path_of
from jaxquant._arguments.shardings import as_varying_as
from jaxquant._interpret.fused import Fused, has_float_input
from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.product import Product
from jaxquant._ptq.batches import Batch, as_batch
from jaxquant._ptq.losses import float_outputs
from jaxquant._ptq.matrices import Roles, numbered
from jaxquant._ptq.model import Model
from jaxquant._ptq.padding import KnowsPadding
from jaxquant._training.learned.activations import WithActivations
from jaxquant._training.learned.places import quantizers_of, with_results
from jaxquant._training.learned.quantizer import Quantizer, roles_of
from jaxquant._types.frozen import freeze


def update_ranges(fn: Callable[..., Any], tree: Any, *args: Any, decay: float = 0.99) -> Any:
    """Moves the static ranges of a tree's activations toward those of one batch.

    It runs the model once, with rounded weights and float inputs. Call it inside the jitted step.

    Args:
      fn: The model or its loss, called as `fn(params, *args)`.
      tree: From `add_quantizers`, with static ranges.
      *args: The batch, or one `Masked` that holds it.
      decay: The weight of the past in the moving average, from 0 to 1.

    Returns:
      The tree with the new ranges. A matrix that saw no data, or only zeros, keeps its own.

    Example:
      >>> w, x, int8 = jnp.eye(2), jnp.array([0.0, 127.0]), jq.Scheme("int8")
      >>> tree = jq.add_quantizers(jnp.matmul, w, x, activations=int8, ranges="running")
      >>> tree = jq.update_ranges(jnp.matmul, tree, 3 * x, decay=0.5)
      >>> jq.quantized(jnp.matmul)(jq.merge_quantizers(tree), 9 * x).round().tolist()
      [0.0, 254.0]
    """
    if not (isinstance(decay, numbers.Real) and 0 <= decay < 1):
        raise ValueError(f"`decay` must be a Python number in [0, 1), but is {decay!r}.")
    quantizers = quantizers_of(tree)
    ranged = {k: q for k, q in quantizers.items() if isinstance(q, WithActivations) and q.start}
    if not ranged:
        raise ValueError(
            "`tree` has no static ranges. `add_quantizers` makes them if `activations` is a "
            "`Scheme` with one scale."
        )
    floats = {
        keys: (q.of_weight if isinstance(q, WithActivations) else q).values("identity", False)
        for keys, q in quantizers.items()
    }
    batch = as_batch(args)
    model = Model(fn, with_results(tree, floats, shares_rest=False), batch.arguments)
    by_path = {path: key for key, (path, _) in zip(model.keys, model.leaves, strict=True)}
    places = {keys: by_path[path_of(keys)] for keys in ranged}
    seen = seen_bounds(model, {places[keys]: roles_of(q.axes) for keys, q in ranged.items()}, batch)

    def updated(keys: Keys, node: Any) -> Any:
        if keys not in ranged:
            return node
        old, new = ranged[keys].first_bounds, seen[places[keys]]
        bounds = jnp.where(jnp.isnan(new), old, decay * old + (1 - decay) * new)
        # Under Flax NNX, the leaves have boxes.
        start = jax.tree.unflatten(jax.tree.structure(node.start), freeze(bounds, "leaves"))
        return dataclasses.replace(node, start=start)

    return map_nodes(updated, tree, lambda node: isinstance(node, Quantizer))


def seen_bounds(model: Model, roles: Mapping[int, Roles], batch: Batch) -> dict[int, Any]:
    """(2, *stack) for each weight: the extremes of its inputs, on average over its products.

    They are NaN for a matrix that saw nothing but zeros. Only a derivative can leave every loop and
    branch of a traced program, so they come back as the cotangents of the weights' labels.
    """
    labels = numbered(model.arrays, roles)

    @jax.jit
    @jax.grad
    def sums(zeros: dict[int, Any], arrays: dict[int, Any], batch: Batch) -> jax.Array:
        probes = {k: labels[k]._replace(matrix=z[0], low=z[1], high=z[2]) for k, z in zeros.items()}
        with (observer := _Observer()).masking(batch.mask, arrays):
            outputs = float_outputs(model.run(arrays, batch, observer, probes))
        return jnp.stack([y.sum() for y in jax.tree.leaves(outputs)]).sum()

    zeros = {key: jnp.zeros((3, *own.matrix.shape), jnp.float32) for key, own in labels.items()}
    found = sums(zeros, model.arrays, batch)
    return {key: _means(x, roles[key].as_matrices(x.shape[1:])[:-2]) for key, x in found.items()}


def _means(sums: jax.Array, stack: Sequence[int]) -> jax.Array:
    sums = sums.reshape(3, *stack)
    return jnp.where(sums[:1] > 0, sums[1:] / jnp.maximum(sums[:1], 1), jnp.nan)


class _Observer(KnowsPadding):
    def observed(self, site: Site, product: Product) -> jax.Array:
        y, w = Fused().product(site, product), product.w
        is_forward = w.labels and w.labels.spans_inputs(w.in_array(product.w_axes.contracting))
        if not (w.labels and is_forward and has_float_input(site, product)):
            return y
        x = jax.lax.stop_gradient(self.without_padding(product).astype(jnp.float32))
        x = jnp.where(jnp.isfinite(x), x, 0)
        low, high = x.min(initial=0), x.max(initial=0)
        probes = [w.for_layer(each, 0) for each in (w.labels.matrix, w.labels.low, w.labels.high)]
        seen = (low < high).astype(jnp.float32), low, high
        return _reporting(y, *jax.tree.map(lambda each: as_varying_as(each, y), (probes, seen)))


@jax.custom_vjp
def _reporting(y: jax.Array, probes: list[jax.Array], seen: tuple[jax.Array, ...]) -> jax.Array:
    """`y`. The cotangents of `probes` are filled with `seen`."""
    return y


_reporting.defvjp(
    lambda y, probes, seen: (y, [0 * p + s for p, s in zip(probes, seen, strict=True)]),
    lambda filled, dy: (dy, filled, None),
)
