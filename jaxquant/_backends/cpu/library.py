"""Loads the kernel library."""

import ctypes
import importlib.resources
from functools import cache
from typing import NamedTuple

import jaxlib.version

# Raise this, here and in ffi/handlers/exports.cc, whenever a handler's arguments change. XLA's
# persistent compilation cache finds handlers by name, and this is part of the name.
INTERFACE_VERSION = 7

# The newest jaxlib on which the handlers were seen to run. XLA does not say beforehand how old a
# handler it supports.
_NEWEST_KNOWN_JAXLIB = "0.12.2"

# pip would otherwise install the wheel that it built last time.
_REINSTALL = "install jaxquant again with `pip install --force-reinstall --no-deps --no-cache-dir`"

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
    sure_to_be_accepted: bool = False  # By this jaxlib.


@cache
def library() -> Library:
    try:
        handle = _open()
    except OSError as error:
        return Library(None, {}, (), (), str(error))
    runnable = _words(handle, "jaxquant_runnable_builds")
    builds = {build.partition("+")[0]: build for build in runnable}
    (headers,) = _words(handle, "jaxquant_jaxlib_version")
    known = max(_release(headers), _release(_NEWEST_KNOWN_JAXLIB))
    accepted = _release(jaxlib.version.__version__) <= known
    return Library(handle, builds, runnable, _words(handle, "jaxquant_builds"), None, accepted)


def _open() -> ctypes.CDLL:
    try:
        file = importlib.resources.files(_PACKAGE) / _FILE
    except ModuleNotFoundError:
        raise OSError(
            f"the kernels were not compiled when jaxquant was installed. Install a C++17 compiler, "
            f"and {_REINSTALL}; `-v` shows the build's output"
        ) from None
    handle = ctypes.CDLL(str(file))
    if handle.jaxquant_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{file} belongs to another version of jaxquant. To cure that, {_REINSTALL}")
    (headers,) = _words(handle, "jaxquant_jaxlib_version")
    if _release(headers) > _release(jaxlib.version.__version__):
        raise OSError(
            f"the kernels were built for jaxlib {headers}, which jaxlib "
            f"{jaxlib.version.__version__} cannot load. Upgrade jaxlib, or {_REINSTALL}"
        )
    return handle


def _words(handle: ctypes.CDLL, symbol: str) -> tuple[str, ...]:
    function = getattr(handle, symbol)
    function.restype = ctypes.c_char_p
    return tuple(function().decode().split())


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:3] if part.isdigit()]
