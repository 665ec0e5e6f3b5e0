"""Learned rounding: AdaRound (Nagel et al., "Up or Down?", 2020)."""

import dataclasses
from functools import cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.codes import code_range
from jaxquant._ops.convert.arithmetic import straight_through
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.fake_quantize import Estimator
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.convert.traced_codebook import looked_up
from jaxquant._ops.moves.leaves import packed, unpacked
from jaxquant._ptq.matrices import as_matrices, from_matrices
from jaxquant._training.learned.quantizer import GAIN, STATIC, Quantizer, roles_of
from jaxquant._types.formats import FloatFormat
from jaxquant._types.frozen import Signs, freeze, is_intact, opaque_zero, thaw
from jaxquant._types.levels import code_values
from jaxquant._types.qarray import QArray

# The paper's rectified sigmoid reaches this far past 0 and 1, and is then clipped.
_OVERSHOOT = 0.1
_SURE = 1e-6  # The least size of a logit whose sign says which level is nearest.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedRounding(Quantizer):
    """The float weight is gone. Each value keeps the level under it, and may take the next."""

    logits: jax.Array  # Positive for the next level.
    lower: Signs  # A QArray.
    weight_dtype: str = dataclasses.field(metadata=STATIC)

    @classmethod
    def starting_at(cls, nearest: QArray, *, weight: jax.Array, **fields: Any) -> Self:
        roles = roles_of(fields["axes"])
        x, near = to_float(as_matrices(weight, roles)), _floats(nearest)
        # Under a negative scale the next level is the smaller value.
        toward_next = (x - near) * (_floats(_moved(nearest, 1)) - near) > 0
        lower = _moved(nearest, jnp.where(toward_next, 0, -1))
        low, high = _floats(lower), _floats(_moved(lower, 1))
        share = jnp.where(high == low, 0, jnp.clip((x - low) / (high - low), 0, 1))
        size = jnp.maximum(jnp.abs(jnp.log((_OVERSHOOT + share) / (1 + _OVERSHOOT - share))), _SURE)
        logits = jnp.where(near == low, -size, size) / GAIN
        return cls(
            logits=from_matrices(logits, weight.shape, roles),
            lower=freeze(lower, "leaves"),
            weight_dtype=weight.dtype.name,
            **fields,
        )

    def is_intact(self) -> jax.Array:
        return is_intact(self.lower, self._abstract(self.weight_dtype))

    @property
    def shares(self) -> jax.Array:
        """How far each soft value lies toward the next level, from 0 to 1."""
        sigmoid = jax.nn.sigmoid(GAIN * self.logits.astype(jnp.float32) + opaque_zero(self.lower))
        return jnp.clip(sigmoid * (1 + 2 * _OVERSHOOT) - _OVERSHOOT, 0, 1)

    def _fake_quantized(self, estimator: Estimator, soft: bool) -> jax.Array:
        if callable(estimator):
            raise ValueError("`learn='rounding'` freezes the weights, so no `estimator` serves it.")
        lower, logits = self._lower(), self._matrices
        low, high = _floats(lower), _floats(_moved(lower, 1))
        between = low + as_matrices(self.shares, roles_of(self.axes)) * (high - low)
        # NaN stays, so that a diverged run shows.
        hard = jnp.where(jnp.isnan(between), between, jnp.where(logits > 0, high, low))
        return to_float(between if soft else straight_through(hard, between), lower.dtype)

    def _quantized(self) -> QArray:
        return _moved(self._lower(), self._matrices > 0)

    def _lower(self) -> QArray:
        return thaw(self.lower, self._abstract(self.weight_dtype))


def _floats(q: QArray) -> jax.Array:
    return dequantize(q, jnp.float32)


def _moved(q: QArray, steps: Any) -> QArray:
    """Each code goes that many levels up, and stops at the ends."""
    format, old = q._layout.format, unpacked(q)
    codes, steps = old.astype(jnp.int32), jnp.asarray(steps, jnp.int32)
    if isinstance(format, FloatFormat):
        in_order, ranks = map(jnp.asarray, _ranked_codes(format))
        codes = looked_up(in_order, jnp.maximum(looked_up(ranks, codes) + steps, 0))
    else:
        codes = jnp.clip(codes + steps, *code_range(format))
    return dataclasses.replace(q, data=packed(codes.astype(old.dtype), q._layout))


@cache
def _ranked_codes(format: FloatFormat) -> tuple[np.ndarray, np.ndarray]:
    """A code for each finite value from the lowest up, and each code's place among those."""
    values = code_values(format)
    levels, codes = np.unique(values, return_index=True)
    finite = np.isfinite(levels)
    return codes[finite].astype(np.int32), np.searchsorted(levels[finite], values).astype(np.int32)
