"""Loads the launcher, and finds what it needs: NVRTC, which `jax[cuda]` brings, and a GPU."""

import ctypes
import importlib.resources
import importlib.util
from functools import cache
from pathlib import Path

import jax
from jaxlib import xla_client

from jaxquant._backends import partitioner

# Raise this, here and in ffi/cuda/launch.cc, whenever a kernel's job or template changes. XLA's
# persistent compilation cache finds the handler by name, and a cached program names its kernels.
INTERFACE_VERSION = 1
TARGET = f"jaxquant_cuda_v{INTERFACE_VERSION}"
_OLDEST_ARCHITECTURE = 8.0  # The first with bfloat16 products and asynchronous copies.


@cache
def launcher() -> ctypes.CDLL:
    """Raises `OSError` if it or NVRTC is missing."""
    nvrtc, builtins = _find_nvrtc()
    if importlib.util.find_spec("jaxquant_kernels") is None:
        raise OSError("the kernels were not compiled when jaxquant was installed")
    file = Path(str(importlib.resources.files("jaxquant_kernels") / "libjaxquant_cuda.so"))
    handle = ctypes.CDLL(str(file))
    if handle.jaxquant_cuda_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{file} belongs to another version of jaxquant")
    handle.jaxquant_cuda_locate(bytes(nvrtc), bytes(builtins), bytes(file.parent))
    handle.jaxquant_cuda_report.restype = ctypes.c_char_p
    return handle


@cache
def why_no_launcher() -> str | None:
    try:
        launcher()
    except OSError as error:
        return str(error)
    return None


@cache
def why_no_handler() -> str | None:
    """None once XLA has it. It needs no GPU, since a program may be compiled without one."""
    if failure := why_no_launcher():
        return failure
    # This starts JAX's backends. Before that, a refusal could not be caught.
    if any(float(gpu.compute_capability) < _OLDEST_ARCHITECTURE for gpu in _gpus()):
        return f"the kernels need a GPU of compute capability {_OLDEST_ARCHITECTURE} or later"
    stages = {
        stage: jax.ffi.pycapsule(getattr(launcher(), f"jaxquant_cuda_{stage}"))
        for stage in ("initialize", "execute")
    }
    try:
        jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")
        partitioner.register(_plugin())
    except RuntimeError as refusal:
        return f"this jaxlib refuses the kernels: {str(refusal).rstrip('.')}"
    return None


def why_no_cuda() -> str | None:
    """None if the kernels can run here."""
    return why_no_handler() or (None if _gpus() else "JAX has no NVIDIA GPU")


def _gpus() -> list[jax.Device]:
    return [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]


def _plugin() -> object:
    """The interface of JAX's CUDA plugin, whose compiler keeps its own table of partitioners."""
    names = [f"jax_plugins.xla_cuda{version}" for version in (13, 12)]
    file = importlib.resources.files(next(filter(importlib.util.find_spec, names)))
    # JAX does not hand out its own handle. Loading the library again gives the same interface.
    return xla_client.load_pjrt_plugin_dynamically("jaxquant", str(file / "xla_cuda_plugin.so"))


def _find_nvrtc() -> tuple[Path, Path]:
    """The one that pip installed for JAX's version of CUDA, and its builtins."""
    spec = importlib.util.find_spec("nvidia")
    for root in spec.submodule_search_locations or () if spec else ():
        for nvrtc in Path(root).glob("*/lib/libnvrtc.so.*"):
            if importlib.util.find_spec(f"jax_cuda{nvrtc.suffixes[1][1:]}_plugin"):
                return nvrtc, next(nvrtc.parent.glob("libnvrtc-builtins.so.*"))
    raise OSError("it needs JAX for CUDA and NVRTC, which `pip install 'jax[cuda13]'` brings")
