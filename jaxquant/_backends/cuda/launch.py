"""One start of a kernel, as ffi/cuda/launch.cc takes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.cuda.library import TARGET
from jaxquant._backends.plans.plan import Result

# A field of a kernel's job. An array is an operand, a `Result` is written, and None is null.
Field = jax.Array | np.ndarray | Result | int | float | None


class Launch(NamedTuple):
    kernel: str  # A C++ template with its arguments.
    blocks: tuple[int, ...]  # Along up to three axes.
    threads: int
    job: Sequence[Field]
    shared_bytes: int = 0

    @property
    def grid(self) -> np.ndarray:
        return np.array([*(*self.blocks, 1, 1)[:3], self.threads, self.shared_bytes], np.int64)

    @property
    def operands(self) -> dict[int, Any]:
        return {i: f for i, f in enumerate(self.job) if isinstance(f, jax.Array | np.ndarray)}

    @property
    def results(self) -> dict[int, Result]:
        return {i: field for i, field in enumerate(self.job) if isinstance(field, Result)}

    @property
    def numbers(self) -> np.ndarray:
        """The job's bits, with zeros for its pointers."""
        return np.array([_bits(field) for field in self.job], np.int64)


def on_gpu(launch: Launch) -> Sequence[jax.Array]:
    results = [jax.ShapeDtypeStruct(*result) for result in launch.results.values()]
    return jax.ffi.ffi_call(TARGET, results)(
        *launch.operands.values(),
        kernel=launch.kernel,
        grid=launch.grid,
        fields=launch.numbers,
        places=np.array([*launch.operands, *launch.results], np.int64),
    )


def template(name: str, *arguments: str | int | bool) -> str:
    words = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(words)}>"


def _bits(field: Field) -> int:
    if isinstance(field, float):
        return int(np.float32(field).view(np.uint32))
    return field if isinstance(field, int) else 0
