"""Loads the kernel library and registers its handlers with XLA."""

import ctypes
import importlib.resources
import warnings
from functools import cache
from typing import NamedTuple

import jax
import jaxlib.version

# Raise this, here and in ffi/handlers/exports.cc, whenever a handler's arguments change. XLA's
# persistent compilation cache finds handlers by name, and this is part of the name.
INTERFACE_VERSION = 1

# A package of its own, so that it is also found when Python runs from a source checkout.
_PACKAGE = "jaxquant_kernels"
_FILE = "libjaxquant_kernels.so"


class Library(NamedTuple):
    handle: ctypes.CDLL | None
    # The best build of each instruction set that this processor runs, slowest set first.
    builds: dict[str, str]
    # Every build that it runs, such as "avx2" and "avx2+vnni".
    runnable: tuple[str, ...]
    built: tuple[str, ...]
    failure: str | None = None


@cache
def library() -> Library:
    try:
        handle = _open()
    except OSError as error:
        return Library(None, {}, (), (), str(error))
    runnable = _words(handle, "jaxquant_runnable_builds")
    builds = {build.partition("+")[0]: build for build in runnable}
    return Library(handle, builds, runnable, _words(handle, "jaxquant_builds"))


@cache
def registered_target(operation: str) -> str:
    """Registers a handler at its first use. One that XLA refused at import would break all JAX."""
    name = f"jaxquant_{operation}_v{INTERFACE_VERSION}"
    handler = getattr(library().handle, f"jaxquant_{operation}")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return name


@cache
def warn_of_missing_kernels() -> None:
    warnings.warn(
        f"jaxquant runs on its JAX backend, with the same results but slower on a CPU, because "
        f"{library().failure}. Set JAXQUANT_BACKEND=jax to silence this warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def _open() -> ctypes.CDLL:
    try:
        file = importlib.resources.files(_PACKAGE) / _FILE
    except ModuleNotFoundError:
        raise OSError(
            "the kernels were not compiled when jaxquant was installed. Install a C++17 compiler "
            "and install jaxquant again; `pip install -v` shows the build's output"
        ) from None
    handle = ctypes.CDLL(str(file))
    if handle.jaxquant_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{file} belongs to another version of jaxquant. Install jaxquant again")
    (headers,) = _words(handle, "jaxquant_jaxlib_version")
    if _release(headers) > _release(jaxlib.version.__version__):
        raise OSError(
            f"the kernels were built for jaxlib {headers}, which jaxlib "
            f"{jaxlib.version.__version__} cannot load. Upgrade jaxlib, or install jaxquant again"
        )
    return handle


def _words(handle: ctypes.CDLL, symbol: str) -> tuple[str, ...]:
    function = getattr(handle, symbol)
    function.restype = ctypes.c_char_p
    return tuple(function().decode().split())


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:3] if part.isdigit()]
