"""A quantizer whose weight's input is quantized too, perhaps in a static range."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxquant._training.learned.quantizer import GAIN, STATIC, Quantizer, roles_of
from jaxquant._training.learned.scales import stretched
from jaxquant._types.fake_quantized import FakeQuantized
from jaxquant._types.frozen import Signs, freeze, is_intact, opaque_zero, thaw
from jaxquant._types.input_spec import ActivationSetting
from jaxquant._types.qarray import QArray, with_activations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WithActivations(Quantizer):
    """Bounds are (2, *stack): the low and the high end of each matrix's range."""

    quantizer: Quantizer
    start: Signs | None = None  # The bounds that data gave. Without them, ranges are dynamic.
    stretch: jax.Array | None = None  # Of each bound, as of a scale. None unless they are learned.
    activations: ActivationSetting = dataclasses.field(metadata=STATIC)

    def __repr__(self) -> str:
        ranges = (
            "dynamic" if self.start is None else "running" if self.stretch is None else "learned"
        )
        return f"WithActivations({self.quantizer!r}, {self.activations!r}, {ranges} ranges)"

    @property
    def of_weight(self) -> Quantizer:
        """`load` restores the static fields of the outer quantizer."""
        return dataclasses.replace(self.quantizer, scheme=self.scheme, axes=self.axes)

    @property
    def first_bounds(self) -> jax.Array:
        assert self.start is not None
        return thaw(self.start, jax.ShapeDtypeStruct((), jnp.float32))

    def starting_at(self, bounds: jax.Array, *, is_learned: bool) -> Self:
        stretch = jnp.zeros_like(bounds) if is_learned else None
        return dataclasses.replace(self, start=freeze(bounds, "leaves"), stretch=stretch)

    def values(self, estimator: Any, soft: bool) -> Any:
        values, roles = self.of_weight.values(estimator, soft), roles_of(self.axes)
        low, high = self._bounds(False)
        return FakeQuantized(values, low, high, self.activations, roles.inputs)

    def merged(self) -> QArray:  # type: ignore[override]
        return with_activations(self.of_weight.merged(), self.activations, *self._bounds(True))

    def is_intact(self) -> jax.Array | bool:
        own = True if self.start is None else is_intact(self.start, self.first_bounds)
        return own & self.of_weight.is_intact()

    @partial(jax.jit, static_argnums=1)
    def _bounds(self, as_stored: bool) -> tuple[Any, Any]:
        """With the rank of the weight, in the order of its own axes or of its codes."""
        if self.start is None:
            return None, None
        stretch = opaque_zero(self.start) + (0 if self.stretch is None else self.stretch)
        bounds = stretched(self.first_bounds, jnp.zeros_like(self.first_bounds) + GAIN * stretch)
        stack, outputs, inputs = self.axes
        sides = range(len(stack), len(stack + outputs + inputs)) if as_stored else outputs + inputs
        return jnp.expand_dims(bounds[0], sides), jnp.expand_dims(bounds[1], sides)
