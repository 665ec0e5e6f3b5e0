"""Which backends there are, and which the caller asked for."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from functools import cache
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxquant._backends.backend import Backend
from jaxquant._backends.cpu.backend import CpuBackend
from jaxquant._backends.cpu.library import library
from jaxquant._backends.cuda.backend import CudaBackend
from jaxquant._backends.cuda.library import why_no_cuda
from jaxquant._types.checks import check_choice, check_flag

KERNELS = ("scalar", "neon", "avx2", "avx512")
Strict = bool | Literal["fused"]


class Choice(NamedTuple):
    name: str
    backends: tuple[Backend, ...]  # Any platform that none of them serves runs plain JAX.
    strict: Strict = False
    export_kernels: bool = False

    def backend_for(self, platform: str | None) -> Backend | None:
        return next((backend for backend in self.backends if backend.platform == platform), None)


# JAX makes this part of every cache key, so a compiled function never outlives its choice.
_chosen = jax.make_user_context(default_value=None)


def available_backends() -> tuple[str, ...]:
    """Lists the backends that can run on this machine.

    Returns:
      `"jax"`, then the kernels that this processor can run, slowest first, then any `"cuda"`.

    Example:
      >>> jq.available_backends()[0]
      'jax'
    """
    return ("jax", *library().builds, *(() if why_no_cuda() else ("cuda",)))


def use_backend(
    name: str, *, strict: Strict = False, export_kernels: bool = False
) -> AbstractContextManager[None]:
    """Chooses the backend for a block of code. Apart from float sums, all give the same bits.

    Outside any such block the environment variable `JAXQUANT_BACKEND` decides, and without that
    the backend is `"auto"`.

    Args:
      name: `"auto"` or one of `available_backends()`. `"auto"` runs the fastest kernels on a CPU,
        and plain JAX elsewhere. `"cuda"` is `"auto"` with the kernels for NVIDIA GPUs.
      strict: If True, a call that no kernel serves raises `NotImplementedError` instead of running
        in JAX. If `"fused"`, so does any product that would dequantize or copy all its weights.
      export_kernels: Whether `jax.export` keeps the kernels. Such a program needs this version of
        jaxquant wherever it is loaded.

    Returns:
      A context manager.

    Example:
      >>> with jq.use_backend("jax"):
      ...     jq.cast([2.5], "int8", rounding="ceil").tolist()
      [3]
    """
    backends = _backends_named("name", name)
    return use_kernels(name, *backends, strict=strict, export_kernels=export_kernels)


def use_build(build: str, *, strict: Strict = False) -> AbstractContextManager[None]:
    """`use_backend` for one of `library().runnable`, such as "avx2" where "avx2+vnni" runs too."""
    check_choice("build", build, library().runnable)
    return use_kernels(build, CpuBackend(build), strict=strict)


def use_kernels(
    name: str, *backends: Backend, strict: Strict = False, export_kernels: bool = False
) -> AbstractContextManager[None]:
    if isinstance(strict, bool | np.bool_):
        strict = bool(strict)
    elif not (isinstance(strict, str) and strict == "fused"):
        raise TypeError(f"`strict` must be True, False or 'fused', but is {strict!r}.")
    return _chosen(Choice(name, backends, strict, check_flag("export_kernels", export_kernels)))


def current_choice() -> Choice:
    return _chosen.value or _default_choice()


def why_missing(kernel: str) -> str:
    if kernel == "cuda":
        return str(why_no_cuda())
    loaded = library()
    if loaded.failure:
        return loaded.failure
    if kernel in loaded.built:
        return "this processor lacks its instructions"
    return "it is for another processor architecture"


@cache
def _default_choice() -> Choice:
    name = os.environ.get("JAXQUANT_BACKEND") or "auto"
    return Choice(name, _backends_named("JAXQUANT_BACKEND", name))


def _backends_named(argument: str, name: str) -> tuple[Backend, ...]:
    if name == "jax":
        return ()
    if name in ("auto", *library().builds):
        return (CpuBackend(library().builds.get(name)),)
    # This starts JAX's backends, which choosing any of the above must not.
    if name == "cuda" and not why_no_cuda():
        return CpuBackend(), CudaBackend()
    choices = ("auto", *available_backends())
    if name not in (*KERNELS, "cuda"):
        check_choice(argument, name, choices)
    raise ValueError(
        f"`{argument}` is {name!r}, which is not available: {why_missing(name)}. The choices "
        f"here are {', '.join(map(repr, choices))}."
    )
