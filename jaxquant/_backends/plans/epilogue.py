"""The plan that finishes a convolution's results while they are in the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.plans.convert import QuantizeOperands, QuantizePlan
from jaxquant._backends.plans.plan import CompoundPlan, Result, Results
from jaxquant._backends.plans.products import NO_PARAMS, ConvolutionPlan, ProductOperands
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """For float32 results of the shape (images, *spatial, channels)."""

    terms: jax.Array  # (3, channels): a shift, a gain and a bias.
    residual: jax.Array | None
    rectifies: bool = field(metadata={"static": True})
    # For the next layer: to 8-bit integers under one scale, by dividing and to nearest even.
    quantize: QuantizePlan | None = field(default=None, metadata={"static": True})
    params: QParams = NO_PARAMS

    def linear(self, y: jax.Array) -> jax.Array:
        shift, gain, bias = self.terms.reshape(3, *[1] * (y.ndim - 1), y.shape[-1])
        y = (y + shift) * gain + bias
        return y if self.residual is None else y + self.residual

    def after(self, run: Callable[..., Sequence[Any]], y: jax.Array) -> list[jax.Array]:
        """The floats. Then any codes, and each image's scale, which is NaN unless it is finite."""
        y = jax.nn.relu(self.linear(y)) if self.rectifies else self.linear(y)
        if not self.quantize:
            return [y]
        (codes,) = run(self.quantize, QuantizeOperands(y, self.params))
        is_finite = jnp.isfinite(y).all(range(1, y.ndim), keepdims=True)
        return [y, codes, jnp.where(is_finite, self.params.scale, np.float32(np.nan))]


class EpilogueOperands(NamedTuple):
    epilogue: Epilogue
    product: ProductOperands


@dataclass(frozen=True)
class EpiloguePlan(CompoundPlan[EpilogueOperands]):
    name = "epilogue"

    convolution: ConvolutionPlan

    def results(self, operands: EpilogueOperands) -> Results:
        y: Any = self.convolution.results(operands.product)[0]
        if not (quantize := operands.epilogue.quantize):
            return (y,)
        scales = Result((y.shape[0], *(1 for _ in y.shape[1:])), FLOAT32)
        return y, *quantize.results(QuantizeOperands(y, NO_PARAMS)), scales

    def apart(self, run: Callable[..., Sequence[Any]], operands: EpilogueOperands) -> list[Any]:
        return operands.epilogue.after(run, *run(self.convolution, operands.product))
