"""The table of handlers, and their registration with XLA, which refuses unsupported versions.

Until JAX has started its CPU backend, it only queues a handler. A refusal is then raised from that
start, where it ends the user's first JAX call, whatever that is.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from jaxquant._backends.cpu import attributes
from jaxquant._backends.cpu.attention import attention
from jaxquant._backends.cpu.library import INTERFACE_VERSION, library
from jaxquant._backends.plans import calibrate, convert, products
from jaxquant._backends.plans.attention import AttentionPlan
from jaxquant._backends.plans.epilogue import EpiloguePlan
from jaxquant._backends.plans.plan import Plan

# The attributes that each plan's handler in ffi/handlers takes.
HANDLERS: dict[type[Plan[Any]], Callable[[Any], attributes.Attributes]] = {
    convert.CastPlan: attributes.cast,
    convert.QuantizePlan: attributes.quantize,
    convert.TangentPlan: attributes.tangent,
    convert.DequantizePlan: attributes.dequantize,
    convert.RequantizePlan: attributes.requantize,
    calibrate.ExtremesPlan: attributes.extremes,
    calibrate.CalibratePlan: attributes.calibrate,
    products.MatmulPlan: attributes.matmul,
    products.IntegerMatmulPlan: attributes.integer_matmul,
    products.BinaryMatmulPlan: attributes.binary_matmul,
    products.ConvolutionPlan: attributes.convolution,
    EpiloguePlan: attributes.epilogue,
    AttentionPlan: attention,
}


def target(operation: str) -> str:
    """What a program calls the handler of `operation`."""
    return f"jaxquant_{operation}_v{INTERFACE_VERSION}"


@cache
def why_no_handlers() -> str | None:
    """None once XLA has them all. This may start JAX's backends."""
    if library().failure or library().sure_to_be_accepted:
        return library().failure
    try:
        jax.devices("cpu")
        _register()
    except RuntimeError as refusal:
        return (
            f"this jaxlib refuses the kernels, and a newer jaxquant or an older jaxlib would cure "
            f"that. It says: {str(refusal).rstrip('.')}"
        )
    return None


def _register() -> None:
    def handler(name: str) -> Any:
        return jax.ffi.pycapsule(getattr(library().handle, f"jaxquant_{name}"))

    for kind in HANDLERS:
        stages = {"instantiate": handler("instantiate"), "execute": handler(kind.name)}
        jax.ffi.register_ffi_target(target(kind.name), stages, platform="cpu")


# A serialized executable is never lowered, so the import is its only chance.
if library().sure_to_be_accepted:
    _register()
