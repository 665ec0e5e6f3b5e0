"""Which backends there are, and which one the caller asked for."""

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
from jaxquant._backends.xla.backend import XLA
from jaxquant._types.checks import check_choice, check_flag

KERNELS = ("scalar", "neon", "avx2", "avx512")
Strict = bool | Literal["fused"]


class Choice(NamedTuple):
    name: str
    backend: Backend
    strict: bool = False
    fused: bool = False  # Whether a product must not expand its weights.
    export_kernels: bool = False


# JAX makes this part of every cache key, so a compiled function never outlives its choice.
_chosen = jax.make_user_context(default_value=None)


def available_backends() -> tuple[str, ...]:
    """`"jax"`, then the kernels that this processor can run, slowest first, then any `"cuda"`.

    >>> jq.available_backends()[0]
    'jax'
    """
    return ("jax", *library().builds, *(() if why_no_cuda() else ("cuda",)))


def use_backend(
    name: str, *, strict: Strict = False, export_kernels: bool = False
) -> AbstractContextManager[None]:
    """A context in which operations run on the backend `name`. The bits are the same on all.

    `name` is `"auto"` or one of `available_backends()`. Outside any such context the environment
    variable `JAXQUANT_BACKEND` decides, and without that it is `"auto"`. With `strict=True`, a call
    that no kernel serves raises `NotImplementedError` instead of running in JAX. With
    `strict="fused"`, so does any product that would dequantize or copy all its weights.

    `jax.export` runs every call in JAX, unless `export_kernels=True`. A program that keeps the
    kernels needs this version of jaxquant wherever it is loaded.

    >>> with jq.use_backend("jax"):
    ...     jq.cast([2.5], "int8", rounding="ceil").tolist()
    [3]
    """
    choice = _with_strict(_choice("name", name), strict)
    return _chosen(choice._replace(export_kernels=check_flag("export_kernels", export_kernels)))


def use_build(build: str, *, strict: Strict = False) -> AbstractContextManager[None]:
    """`use_backend` for one of `library().runnable`, such as "avx2" where "avx2+vnni" runs too."""
    check_choice("build", build, library().runnable)
    return _chosen(_with_strict(Choice(build, CpuBackend(build)), strict))


def use_choice(choice: Choice) -> AbstractContextManager[None]:
    return _chosen(choice)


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
    return _choice("JAXQUANT_BACKEND", os.environ.get("JAXQUANT_BACKEND") or "auto")


def _with_strict(choice: Choice, strict: Strict) -> Choice:
    if isinstance(strict, bool | np.bool_):
        return choice._replace(strict=bool(strict))
    if not (isinstance(strict, str) and strict == "fused"):
        raise TypeError(f"`strict` must be True, False or 'fused', but is {strict!r}.")
    return choice._replace(strict=True, fused=True)


def _choice(argument: str, name: str) -> Choice:
    # Only a question about the GPU may start JAX's backends.
    if name == "cuda" and not why_no_cuda():
        return Choice(name, CudaBackend())
    if name in ("auto", "jax", *library().builds):
        return Choice(name, XLA if name == "jax" else CpuBackend(library().builds.get(name)))
    choices = ("auto", *available_backends())
    if name not in (*KERNELS, "cuda"):
        check_choice(argument, name, choices)
    raise ValueError(
        f"`{argument}` is {name!r}, which is not available: {why_missing(name)}. The choices "
        f"here are {', '.join(map(repr, choices))}."
    )
