"""Loads the launcher, and finds what it needs: NVRTC, which `jax[cuda]` brings, and a GPU."""

import ctypes
import importlib.resources
import importlib.util
from functools import cache
from pathlib import Path

import jax

# Raise this whenever a kernel's job or template changes. XLA's persistent compilation cache finds
# the handler by this name, and a cached program names its kernels.
TARGET = "jaxquant_cuda_v1"
OLDEST_ARCHITECTURE = 8.0  # The first with bfloat16 products and asynchronous copies.


@cache
def launcher() -> ctypes.CDLL:
    """Raises `OSError` if it or NVRTC is missing."""
    nvrtc, builtins = _find_nvrtc()
    if importlib.util.find_spec("jaxquant_kernels") is None:
        raise OSError("the kernels were not compiled when jaxquant was installed")
    file = Path(str(importlib.resources.files("jaxquant_kernels") / "libjaxquant_cuda.so"))
    handle = ctypes.CDLL(str(file))
    handle.jaxquant_cuda_locate(bytes(nvrtc), bytes(builtins), bytes(file.parent))
    handle.jaxquant_cuda_report.restype = ctypes.c_char_p
    return handle


@cache
def why_no_launcher() -> str | None:
    """None once XLA has the handler, or will have it when JAX starts."""
    try:
        handle = launcher()
    except OSError as error:
        return str(error)
    stages = {
        stage: jax.ffi.pycapsule(getattr(handle, f"jaxquant_cuda_{stage}"))
        for stage in ("initialize", "execute")
    }
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")
    return None


def why_no_cuda() -> str | None:
    """None if the kernels can run here. This may start JAX's backends."""
    if failure := why_no_launcher():
        return failure
    return _why_too_old() if _gpus() else "JAX has no NVIDIA GPU"


def why_not_lowerable() -> str | None:
    """Like `why_no_cuda`, but a program may be compiled for a GPU on a machine without one."""
    return why_no_launcher() or _why_too_old()


def _gpus() -> list[jax.Device]:
    return [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]


def _why_too_old() -> str | None:
    if any(float(gpu.compute_capability) < OLDEST_ARCHITECTURE for gpu in _gpus()):
        return f"the kernels need a GPU of compute capability {OLDEST_ARCHITECTURE} or later"
    return None


def _find_nvrtc() -> tuple[Path, Path]:
    """The newest that pip has installed, and its builtins."""
    spec = importlib.util.find_spec("nvidia")
    roots = map(Path, (spec and spec.submodule_search_locations) or ())
    found = [path for root in roots for path in root.glob("*/lib/libnvrtc.so.*")]
    if not found:
        raise OSError("NVRTC is not installed. `pip install 'jax[cuda13]'` brings it")
    nvrtc = max(found, key=lambda path: path.name)
    return nvrtc, next(nvrtc.parent.glob("libnvrtc-builtins.so.*"))
