"""What weights from `quantize_model` say about their inputs: a rotation, a scheme and a range."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp

from jaxquant._ops.convert.hadamard import rotated
from jaxquant._ops.products.activations import Activations, in_model
from jaxquant._ops.products.contraction import Axes, Operand
from jaxquant._types.qarray import QArray, untransformed, without_activations


def in_stored_basis(x: Operand, x_axes: Axes, q: QArray, q_axes: Axes) -> tuple[Operand, QArray]:
    """Operands with the same product. `q` stays rotated unless it contracts a matrix's inputs."""
    if not q._input.rotated or isinstance(x, QArray):
        return x, q
    pairs = zip(q_axes.contracting, x_axes.contracting, strict=True)
    places = {q._permutation[axis]: place for axis, place in pairs}
    varying = [stored for stored, length in enumerate(q._input.smoothing.shape) if length != 1]
    if not {q.ndim - 1, *varying} <= places.keys():
        return x, q
    factors = jnp.expand_dims(q._input.smoothing.squeeze(), range(len(varying), x.ndim))
    factors = jnp.moveaxis(factors, range(len(varying)), [places[stored] for stored in varying])
    smoothed = x.astype(jnp.float32) / factors
    return rotated(smoothed, q._input.rotation_block, places[q.ndim - 1]), untransformed(q)


def split_activations(
    q: QArray, contracting: Sequence[int], given: Activations
) -> tuple[QArray, Activations]:
    """`q` without its own setting, and that setting, or else `given`."""
    spec = q._input
    if spec.activations is None:
        return q, given
    own = in_model(replace(given, rule=spec.activations, bounds=None))
    if spec.rotated:
        own = Activations()  # It is meant for rotated inputs.
    elif spec.low is not None and spec.high is not None:
        # Matrices that run together share a range.
        bounds = jnp.stack([spec.low.min(), spec.high.max()])
        own = replace(own, bounds=bounds) if _contracts_inputs(q, contracting) else Activations()
    return without_activations(q), own


def _contracts_inputs(q: QArray, contracting: Sequence[int]) -> bool:
    """They are stored last. A derivative contracts the outputs, for which a range does not hold."""
    long = [axis for axis, length in enumerate(q.shape) if length != 1]
    return bool(long) and max(long, key=q._permutation.__getitem__) in contracting
