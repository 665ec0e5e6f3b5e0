"""What weights from `quantize_model` say about their inputs: a rotation, a scheme and a range."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxquant._ops.convert.hadamard import rotated
from jaxquant._ops.products.activations import Activations, in_model
from jaxquant._ops.products.contraction import Axes
from jaxquant._types.qarray import QArray
from jaxquant._types.rotated import RotatedQArray
from jaxquant._types.with_activations import QArrayWithActivations, without_activations


def in_stored_basis(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes
) -> tuple[jax.Array | QArray, QArray]:
    """Operands with the same product. `q` stays rotated unless that sums one matrix's inputs."""
    if not isinstance(q, RotatedQArray) or isinstance(x, QArray):
        return x, q
    pairs = zip(q_axes.contracting, x_axes.contracting, strict=True)
    places = {q._permutation[axis]: place for axis, place in pairs}
    varying = [stored for stored, length in enumerate(q.smoothing.shape) if length != 1]
    if not {q.ndim - 1, *varying} <= places.keys():
        return x, q
    factors = jnp.expand_dims(q.smoothing.squeeze(), range(len(varying), x.ndim))
    factors = jnp.moveaxis(factors, range(len(varying)), [places[stored] for stored in varying])
    return rotated(x.astype(jnp.float32) / factors, q.block, places[q.ndim - 1]), q._untransformed


def split_activations(
    q: QArray, summed: Sequence[int], given: Activations
) -> tuple[QArray, Activations]:
    """`q` without its own setting, and that setting, or else `given`."""
    if not isinstance(q, QArrayWithActivations):
        return q, given
    own = in_model(replace(given, rule=q.activations, bounds=None))
    if isinstance(q, RotatedQArray):
        own = Activations()  # It is meant for rotated inputs.
    elif q.input_low is not None and q.input_high is not None:
        # Matrices that run together share a range.
        bounds = jnp.stack([q.input_low.min(), q.input_high.max()])
        own = replace(own, bounds=bounds) if sums_inputs(q, summed) else Activations()
    return without_activations(q), own


def sums_inputs(q: QArray, summed: Sequence[int]) -> bool:
    """They are stored last. A derivative sums the outputs, for which a range does not hold."""
    long = [axis for axis, length in enumerate(q.shape) if length != 1]
    return bool(long) and max(long, key=q._permutation.__getitem__) in summed
