"""Registers the handlers with XLA, which refuses those of a version that it does not support.

Until JAX has started its CPU backend, it only queues a handler. A refusal is then raised from that
start, where it ends the user's first JAX call, whatever that is.
"""

from functools import cache

import jax

from jaxquant._backends.cpu.handlers import HANDLERS
from jaxquant._backends.cpu.library import INTERFACE_VERSION, library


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
    for kind in HANDLERS:
        handler = getattr(library().handle, f"jaxquant_{kind.name}")
        jax.ffi.register_ffi_target(target(kind.name), jax.ffi.pycapsule(handler), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target(kind.name))


# A serialized executable is never lowered, so the import is its only chance.
if library().sure_to_be_accepted:
    _register()
