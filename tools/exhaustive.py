"""Sends every float32 through `cast` and `quantize`, and compares the bits with tests/reference.

    python tools/exhaustive.py                                 # everything
    python tools/exhaustive.py --fraction 0.001 --minutes 1    # a slice, for CI

The vector kernels' casts are always finished. The quantize conventions and then the JAX backend
go on for `--minutes`. A part that is cut short has still sampled every sign and exponent evenly.

The reference is too slow to ask 2^32 times. But rounding is monotonic, so its answer is a step
function of the bit pattern: bisection finds every step once, and each run of results between two
steps must then have its least and its greatest equal to the expected code. Where the steps are
too many (large integers, float32 itself), a closed form takes their place.
"""

import argparse
import importlib
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxquant as jq

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = str(TESTS), str(TESTS / "helpers")
reference: Any = importlib.import_module("reference")
bits: Any = importlib.import_module("bits")

# A binade is the patterns that share a sign and an exponent.
BINADE, BINADES = 1 << 23, 512
# An integer target that wraps, or has 32 bits, has too many steps from this exponent on.
DENSE_EXPONENT = 12

TARGETS = (
    "bool",
    *(f"{sign}int{width}" for width in (2, 4, 8, 16, 32) for sign in ("", "u")),
    *(name for name in reference.FLOATS if not name.startswith("float6")),
)


class Cast(NamedTuple):
    target: str
    rounding: str
    overflow: str

    def actual(self, x: jax.Array) -> jax.Array:
        return jq.cast(x, self.target, rounding=self.rounding, overflow=self.overflow)

    def expected(self, x: np.ndarray) -> np.ndarray:
        return bits.bits_of(reference.cast(x, *self))


class Quantize(NamedTuple):
    format: str
    convention: str
    scale: float
    zero_point: int

    @property
    def scheme(self) -> jq.Scheme:
        return jq.Scheme(self.format, convention=self.convention)

    def actual(self, x: jax.Array) -> jax.Array:
        return jq.quantize(x, self.scheme, self.scale, self.zero_point).data

    def expected(self, x: np.ndarray) -> np.ndarray:
        codes = reference.quantize(x, self.scheme, reference.Params(self.scale, self.zero_point))
        return bits.bits_of(codes.astype(self.format))


Case = Cast | Quantize
CASTS = tuple(
    Cast(target, rounding, overflow)
    for target in TARGETS
    for rounding in reference.DETERMINISTIC
    for overflow in reference.overflow_modes(target)
)
QUANTIZERS = tuple(
    Quantize(format, convention, scale, zero_point)
    for convention in ("onnx", "torch", "fbgemm", "tflite")
    for format, scale, zero_point in (("int8", 0.3, 3), ("uint8", 0.1, 128), ("int16", 7e-5, -9))
)


def floats(patterns: np.ndarray) -> np.ndarray:
    return patterns.astype(np.uint32, copy=False).view(np.float32)


@cache
def dense_exponents(case: Case) -> range:
    """The exponent fields under which `closed_form` gives the expected results."""
    if isinstance(case, Cast) and case.target == "float32":
        return range(255)
    if isinstance(case, Cast) and "int" in case.target:
        width = reference.format_of(case.target).bits
        if case.overflow == "wrap":
            # Larger values are multiples of 2^width, so they are one run again.
            return range(127 + DENSE_EXPONENT, 127 + 23 + width)
        if width == 32:
            return range(127 + DENSE_EXPONENT, 127 + 32)
    return range(0)


@cache
def steps(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """The pattern at which each run of equal results starts, and that result."""
    # Equal ends imply a constant only on a stretch that holds no NaN beside a number, and that is
    # too short for an integer to wrap around.
    ends = np.add.outer(np.arange(BINADES) * BINADE, [0, 1, BINADE - 1])
    integers = np.arange(1 << DENSE_EXPONENT, dtype=np.float32)
    points = np.union1d(ends, np.concatenate([integers, -integers]).view(np.uint32))
    codes = case.expected(floats(points))
    dense, exponents = dense_exponents(case), points[:-1] // BINADE % 256
    wanted = (exponents < dense.start) | (exponents >= dense.stop)
    # Each column is a stretch: its two ends, and their results.
    stretches = np.stack([points[:-1], points[1:], codes[:-1], codes[1:]])[:, wanted]
    starts = [points]
    while stretches.size:
        low, high, low_code, high_code = stretches
        differ = low_code != high_code
        starts.append(high[differ & (high - low == 1)])
        low, high, low_code, high_code = stretches[:, differ & (high - low > 1)]
        middle = (low + high) // 2
        code = case.expected(floats(middle))
        stretches = np.hstack([[low, middle, low_code, code], [middle, high, code, high_code]])
    points = np.unique(np.concatenate(starts))
    codes = case.expected(floats(points))
    changes = np.concatenate([[True], codes[:-1] != codes[1:]])
    return points[changes], codes[changes]


class Chunk:
    """Consecutive patterns within one binade."""

    def __init__(self, first: int, size: int) -> None:
        self.first, self.size = first, size
        self.values = floats(np.arange(size, dtype=np.uint32) + np.uint32(first))
        self._integers: dict[str, np.ndarray] = {}

    def integers(self, rounding: str) -> np.ndarray:
        # From 2^23 on, every float32 is an integer already.
        rounding = rounding if abs(self.values[0]) < BINADE else "toward_zero"
        if rounding not in self._integers:
            exact = np.float64(self.values)
            self._integers[rounding] = reference.round_to_integer(exact, rounding).astype(np.int64)
        return self._integers[rounding]

    def closed_form(self, case: Cast) -> np.ndarray:
        if case.target == "float32":
            return self.values.view(np.uint32)
        format, n = reference.format_of(case.target), self.integers(case.rounding)
        n = n if case.overflow == "wrap" else np.clip(n, format.low, format.high)
        codes = n.astype(f"uint{max(format.bits, 8)}")
        return codes if format.bits >= 8 else codes & (2**format.bits - 1)

    def checker(self, case: Case) -> Callable[[np.ndarray], bool]:
        """A fast test of whether an array holds this chunk's results."""
        if isinstance(case, Cast) and self.first // BINADE % 256 in dense_exponents(case):
            return partial(_equals, self.closed_form(case))
        starts, codes = steps(case)
        begin, end = np.searchsorted(starts, [self.first, self.first + self.size - 1], "right")
        offsets = np.maximum(starts[begin - 1 : end] - self.first, 0)
        return partial(_has_runs, offsets, codes[begin - 1 : end])


def _equals(expected: np.ndarray, y: np.ndarray) -> bool:
    is_narrow = bits.width(y.dtype) < 8
    return np.array_equal(bits.bits_of(y) if is_narrow else y.view(expected.dtype), expected)


def _has_runs(offsets: np.ndarray, codes: np.ndarray, y: np.ndarray) -> bool:
    raw = y.view(codes.dtype)
    least, greatest = np.minimum.reduceat(raw, offsets), np.maximum.reduceat(raw, offsets)
    return least.tobytes() == greatest.tobytes() and _equals(codes, least.view(y.dtype))


def describe_fault(case: Case, chunk: Chunk, y: np.ndarray) -> str:
    try:
        bits.assert_same_bits(bits.bits_of(y), case.expected(chunk.values), inputs=chunk.values)
    except AssertionError as error:
        return str(error)
    return "the quick check failed where the reference agrees, which is a fault of this tool"


@cache
def compiled(case: Case, backend: str, size: int) -> Callable[[jax.Array], jax.Array]:
    with jq.use_backend(backend, strict=True):
        return jax.jit(case.actual).lower(jax.ShapeDtypeStruct((size,), np.float32)).compile()


class Part(NamedTuple):
    title: str
    cases: Sequence[Case]
    backends: Sequence[str]
    chunk_size: int


def check_chunk(part: Part, first: int) -> dict[str, str]:
    """A description of what is wrong, for each case and backend that fails."""
    chunk, faults = Chunk(first, part.chunk_size), {}
    x = jax.device_put(chunk.values)
    for case in part.cases:
        is_right = chunk.checker(case)
        for backend in part.backends:
            y = np.asarray(compiled(case, backend, chunk.size)(x))
            if not is_right(y):
                faults[f"{case} on {backend}"] = describe_fault(case, chunk, y)
    return faults


def rounds(chunk_size: int, fraction: float) -> Iterator[list[int]]:
    """The first patterns of all chunks. Each round takes one more chunk from every binade."""
    count = BINADE // chunk_size
    # An odd stride visits every chunk, and starts at the one that holds zero or infinity.
    strides = np.random.default_rng(0).integers(count, size=BINADES) | 1
    for turn in range(math.ceil(fraction * count)):
        yield (np.arange(BINADES) * BINADE + turn * strides % count * chunk_size).tolist()


def run_part(
    part: Part, fraction: float, deadline: float, map_: Callable[..., Iterator[dict[str, str]]]
) -> tuple[int, dict[str, str]]:
    """How many patterns were checked, and the faults. The first round is always run."""
    planned, checked, faults = list(rounds(part.chunk_size, fraction)), 0, {}
    total = len(planned) * BINADES * part.chunk_size
    with tqdm(desc=part.title, total=total, unit="", unit_scale=True, mininterval=1) as progress:
        for firsts in planned:
            for found in map_(partial(check_chunk, part), firsts):
                for name in found.keys() - faults.keys():
                    faults[name] = found[name]
                    progress.write(f"WRONG: {name}: {found[name]}")
                checked += part.chunk_size
                progress.update(part.chunk_size)
            if time.monotonic() > deadline:
                break
    return checked, faults


def take_one_core(cores: Any) -> None:
    """A worker with a core to itself keeps its results in that core's cache until it checks."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    available = [name for name in jq.available_backends() if name != "cuda"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fraction", type=float, default=1, help="the share of patterns to try")
    parser.add_argument(
        "--minutes", type=float, default=10, help="the time for all but the kernels' casts"
    )
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=available,
        default=[name for name in available if name != "scalar"],
        help="default: all but scalar",
    )
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS, metavar="DTYPE")
    arguments = parser.parse_args(argv)
    if not 0 < arguments.fraction <= 1:
        parser.error(f"--fraction must lie in (0, 1], but is {arguments.fraction}")
    return arguments


def plan(arguments: argparse.Namespace) -> list[Part]:
    casts = [case for case in CASTS if case.target in arguments.targets]
    kernels = [name for name in arguments.backends if name != "jax"]
    pure = [name for name in arguments.backends if name == "jax"]
    share = 1 << max(int(arguments.fraction * BINADE).bit_length() - 1, 6)
    parts = [
        Part("cast", casts, kernels, min(share, 1 << 20)),
        Part("quantize", QUANTIZERS, kernels, min(share, 1 << 20)),
        Part("quantize", QUANTIZERS, pure, min(share, 1 << 18)),
        Part("cast", casts, pure, min(share, 1 << 16)),
    ]
    return [
        part._replace(title=f"{part.title} on {', '.join(part.backends)}")
        for part in parts
        if part.backends
    ]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    # Otherwise glibc returns each result's pages to the system, and page faults take most time.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 25), MALLOC_TRIM_THRESHOLD_=str(1 << 29))
    context = multiprocessing.get_context("spawn")
    cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    free_cores = context.SimpleQueue()
    for core in cores:
        free_cores.put(core)

    lines, failed, seconds_left = [], False, 60 * arguments.minutes
    with ProcessPoolExecutor(len(cores), context, take_one_core, (free_cores,)) as pool:
        for part in plan(arguments):
            is_timed = "jax" in part.backends or part.cases is QUANTIZERS
            start = time.monotonic()
            # The JAX backend's casts come last, and must get their turn.
            allowed = seconds_left / 2 if part.cases is QUANTIZERS else seconds_left
            deadline = start + allowed if is_timed else math.inf
            checked, faults = run_part(part, arguments.fraction, deadline, pool.map)
            seconds = time.monotonic() - start
            seconds_left -= seconds * is_timed
            failed |= bool(faults)
            lines.append(
                f"{part.title}: {len(part.cases)} cases, {checked:,} patterns each "
                f"({checked / 2**32:.2%}), {len(faults)} wrong, {seconds:.0f} s"
            )

    print(f"\njaxquant {jq.__version__}, jax {jax.__version__}, {len(cores)} cores")
    print(*lines, sep="\n")
    print(f"Cast targets, in every overflow mode: {', '.join(arguments.targets)}")
    print(f"Cast roundings: {', '.join(reference.DETERMINISTIC)}")
    for name, cases in itertools.groupby(QUANTIZERS, lambda case: case.convention):
        settings = (f"{case.format} (s={case.scale}, z={case.zero_point})" for case in cases)
        print(f"Quantize, {name}: {', '.join(settings)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
