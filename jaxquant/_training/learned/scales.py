"""Learned scales, zero points and offsets: LSQ (Esser et al., 2020) and LSQ+ (Bhalgat et al.)."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._ops.calibrate.minmax import trainable
from jaxquant._ops.convert.arithmetic import (
    exact_product,
    exact_quotient,
    exact_sum,
    straight_through,
)
from jaxquant._ops.convert.fake_quantize import Estimator, fake_quantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._training.learned.quantizer import GAIN, Quantizer
from jaxquant._types.formats import level_range
from jaxquant._types.frozen import Signs, freeze, is_intact, opaque_zero, thaw
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray, stored_params
from jaxquant._types.scheme import E8M0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedScales(Quantizer):
    """It learns changes that start at 0 and have no unit, so decay leads back to the start."""

    weight: jax.Array
    stretch: jax.Array  # Of each scale: nearly the logarithm of its ratio to the start.
    shift: jax.Array | None  # Of each zero point or offset, as a share of the range.
    start: Signs  # The calibrated parameters, as they are stored.

    @classmethod
    def starting_at(cls, q: QArray, **fields: Any) -> Self:
        start = stored_params(q)
        zeros = jax.tree.map(jnp.zeros_like, trainable(start))
        frozen = freeze(start, "leaves")
        return cls(stretch=zeros.scale, shift=zeros.zero_point, start=frozen, **fields)

    def is_intact(self) -> jax.Array:
        return is_intact(self.start, self._abstract_start())

    def _fake_quantized(self, estimator: Estimator, soft: bool) -> jax.Array:
        x = self._matrices
        if estimator != "identity":
            return self._round_trip(x, estimator)
        # Under `fake_quantize(estimator="identity")`, an offset would get no gradient.
        y = self._round_trip(lax.stop_gradient(x), "clipped")
        return straight_through(y, y + x)

    def _quantized(self) -> QArray:
        return quantize(self._matrices, self.scheme, self._params())

    def _round_trip(self, x: jax.Array, estimator: Estimator) -> jax.Array:
        return fake_quantize(x, self.scheme, self._params(), estimator=estimator)

    def _abstract_start(self) -> QParams:
        return stored_params(self._abstract(self.weight.dtype))

    def _params(self) -> QParams:
        """All arithmetic is exact, or what `jit` fuses could change a scale and with it a code."""
        start = trainable(thaw(self.start, self._abstract_start()))
        stretch = self.stretch.astype(jnp.float32) + opaque_zero(self.start)
        scale = stretched(start.scale, GAIN * stretch)
        if self.scheme.scale_dtype == E8M0:
            # These round upward, so the least gain would double them. Now they round to nearest.
            scale = straight_through(exact_product(scale, jnp.float32(math.sqrt(0.5))), scale)
        zero_point = None if self.shift is None else self._shifted(start, self.shift)
        # XLA would otherwise repeat all this for each value of a group.
        return lax.optimization_barrier(
            dataclasses.replace(start, scale=scale, zero_point=zero_point)
        )

    def _shifted(self, start: QParams, shift: jax.Array) -> jax.Array:
        low, high = level_range(self.scheme._code_format)
        steps = exact_product(shift.astype(jnp.float32), jnp.float32(GAIN / 2 * (high - low)))
        if not self.scheme.offset:
            return exact_sum(start.zero_point, steps)
        offset = exact_sum(start.zero_point, exact_product(steps, start.scale))
        if self.scheme.scale_scheme and not low:
            # Offsets that share a scale must share a sign.
            return straight_through(jnp.where(jnp.signbit(offset), offset, 0), offset)
        return offset


def stretched(scale: jax.Array, amount: jax.Array) -> jax.Array:
    """Times 1 + a, or over 1 - a. That is near exp(a), whose bits vary between backends."""
    grows = amount >= 0
    factor = exact_sum(jnp.ones_like(amount), jnp.where(grows, amount, -amount))
    return jnp.where(grows, exact_product(scale, factor), exact_quotient(scale, factor))
