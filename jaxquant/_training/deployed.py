"""Where a deployed layer departs from the usual scheme of a name, training does too."""

from collections.abc import Sequence

import jax
from jax import lax

from jaxquant._ops.products.convolve import int8_for_pixels
from jaxquant._ptq.matrices import Roles, scheme_for, suitable
from jaxquant._training.geometry import Geometry
from jaxquant._training.gradient_schemes import without_clipping
from jaxquant._training.recipe import Operand
from jaxquant._types.model_schemes import weight_scheme

_INPUT, _FORWARD, _BACKWARD = 0, 1, 3  # Among the six operands. The last two are the weight.


def as_deployed(
    operands: Sequence[Operand], product: Geometry, w: jax.Array, is_table: bool, is_default: bool
) -> tuple[list[Operand], str | None]:
    """The six operands for this weight, and what it gets if that is not what was asked for."""
    six, name = list(operands), operands[_FORWARD].name
    if six[_INPUT].name == "int8" and product.primitive is lax.conv_general_dilated_p:
        six[_INPUT] = six[_INPUT]._replace(
            scheme=int8_for_pixels(w.shape[product.w.contracting[0]])
        )
    if name is None:
        return six, None
    roles = Roles(
        product.w.batch, product.w.free, product.window + product.w.contracting, True, is_table
    )
    usual, asked = weight_scheme(name), scheme_for(roles, name, is_default)
    scheme = next(suitable(asked, jax.ShapeDtypeStruct(w.shape, w.dtype), roles))
    for i in _FORWARD, _BACKWARD:
        if scheme != usual and six[i].name == name:
            is_stochastic = six[i].rounding == "stochastic"
            unclipped = without_clipping(scheme, is_stochastic=is_stochastic)
            six[i] = six[i]._replace(
                scheme=unclipped if is_stochastic or i == _BACKWARD else scheme
            )
    if scheme != asked:
        return six, f"{scheme} as when deployed, since the groups of {name!r} do not suit its shape"
    if scheme.format != usual.format:
        return six, "int8 as when deployed, since it is an embedding and the output layer"
    return six, None
