"""A weight in training whose input is quantized too."""

import dataclasses

import jax

from jaxquant._types.groups import Shape
from jaxquant._types.input_spec import ActivationSetting
from jaxquant._types.stand_in import StandIn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FakeQuantized(StandIn):
    """Floats, with what a `QArray` would say about its input. `quantized` acts on that."""

    values: jax.Array
    # A static range for each matrix, or None. They broadcast against `values`.
    low: jax.Array | None
    high: jax.Array | None
    activations: ActivationSetting = dataclasses.field(metadata={"static": True})
    input_axes: Shape = dataclasses.field(metadata={"static": True})

    _REFUSAL = (
        "This weight's input is quantized too, so run its model through "
        "`jaxquant.quantized(fn)`. Its floats are in `.values`."
    )
    __jax_array__ = StandIn._refuse

    @property
    def base(self) -> jax.Array:
        return self.values
