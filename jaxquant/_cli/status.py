"""`jaxquant` alone: versions, backends, and why any backend is missing."""

import importlib.metadata
import platform

import jax

import jaxquant
from jaxquant._backends.choice import KERNELS, current_choice, why_missing
from jaxquant._backends.cpu.library import library
from jaxquant._backends.cpu.targets import why_no_handlers
from jaxquant._backends.cuda.library import why_no_cuda


def show_status() -> None:
    print(f"jaxquant {jaxquant.__version__}")
    for package in ("jax", "jaxlib", "numpy", "ml_dtypes"):
        print(f"{package} {importlib.metadata.version(package)}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"JAX devices: {jax.device_count()} x {jax.devices()[0].device_kind}")

    print("\nBackends:\n  jax     available")
    for kernel in KERNELS:
        build = library().builds.get(kernel)
        state = f"available ({build})" if build else f"missing: {why_missing(kernel)}"
        if build and (refusal := why_no_handlers()):
            state = f"missing: {refusal}"
        print(f"  {kernel:<8}{state}")
    print(f"  cuda    {f'missing: {failure}' if (failure := why_no_cuda()) else 'available'}")
    try:
        name = current_choice().name
    except ValueError as error:
        raise SystemExit(f"\n{error}") from None
    fastest = "jax" if why_no_handlers() else [*library().builds][-1]
    detail = f" ({fastest} on the CPU)" if name == "auto" else ""
    print(f"\nDefault: {name}{detail}")
