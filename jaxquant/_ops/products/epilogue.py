"""A convolution and its epilogue as one call, with the derivative of the two in turn."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.convert import QuantizePlan
from jaxquant._backends.plans.epilogue import Epilogue
from jaxquant._ops.calibrate.minmax import minmax
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.products.activations import Activations
from jaxquant._ops.products.convolve import Convolution, convolve
from jaxquant._ops.products.planning import Route
from jaxquant._types.layout import layout_for
from jaxquant._types.qarray import QArray, from_stored
from jaxquant._types.scheme import Scheme

# What the kernel can quantize by, whether symmetric or not.
_IN_KERNEL = [Scheme(name, symmetric=kind) for name in ("int8", "uint8") for kind in (False, True)]


@partial(jax.jit, static_argnums=3)
def convolve_with_epilogue(
    x: jax.Array,
    rounded: QArray | None,
    q: QArray,
    how: Convolution,
    activations: Activations,
    epilogue: Epilogue,
    following: Activations,
) -> tuple[jax.Array, QArray | None, Route]:
    """The result, and what the next layer's static range, in `following`, rounds it to.

    That is None where the next layer must do so itself. `rounded` is the same for `x`.
    """

    def linear(x: jax.Array, q: QArray, activations: Activations, epilogue: Epilogue) -> jax.Array:
        return epilogue.linear(convolve(x, q, how, activations)[0])

    def tangent(primals: Any, tangents: Any) -> jax.Array | None:
        structure: Any
        leaves, structure = jax.tree.flatten(primals[1:])
        given = {i: d for i, d in enumerate(structure.flatten_up_to(tangents[1:])) if d is not None}
        if not given:
            return None

        def of_some(some: dict[int, jax.Array]) -> jax.Array:
            return linear(*structure.unflatten(some.get(*pair) for pair in enumerate(leaves)))

        _, d_y = jax.jvp(of_some, [{i: leaves[i] for i in given}], [given])
        return jnp.where(primals[0] > 0, d_y, 0) if primals[-1].rectifies else d_y

    scheme: Any = following.rule
    operands, rank = (x, q, activations, epilogue), x.ndim
    if following.bounds is not None and scheme in _IN_KERNEL:
        params, _ = minmax(following.bounds.reshape(*[1] * (rank - 1), -1), scheme)
        plan = QuantizePlan.for_scheme(scheme, rank, "codes")
        epilogue = replace(epilogue, quantize=plan, params=params)
    given = lax.stop_gradient((x if rounded is None else rounded, q, activations, epilogue))
    (y, *stored), route = convolve(*given[:2], how, *given[2:])
    codes = None
    if stored:
        params = replace(epilogue.params, scale=stored[1])
        codes = from_stored(stored[0], params, layout_for(scheme, y.shape, y.dtype))
    return with_tangent(tangent, y, *operands), codes, route
