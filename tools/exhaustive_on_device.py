"""The cases of exhaustive.py, for every float32, on JAX's default device, such as a GPU.

    python tools/exhaustive_on_device.py

Results are checked where they are made, since copying them to the host would take hours. A step
function is right if it is right on both sides of each of the reference's steps, and has no more.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from exhaustive import (
    BINADE,
    BINADES,
    CASTS,
    QUANTIZERS,
    Case,
    Cast,
    bits,
    dense_exponents,
    floats,
    reference,
    steps,
)
from jax import lax
from tqdm import tqdm

_ROUNDINGS = {
    "nearest_even": jnp.rint,
    "nearest_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "toward_zero": jnp.trunc,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "to_odd": lambda x: jnp.where(jnp.floor(x) % 2 == 1, jnp.floor(x), jnp.ceil(x)),
}


def bits_of(y: jax.Array) -> jax.Array:
    if y.dtype != bool:
        y = lax.bitcast_convert_type(y, f"uint{bits.width(y.dtype)}")
    return y.astype(jnp.uint32)


def closed_form(case: Cast, x: jax.Array) -> jax.Array:
    """The bits that are due under `dense_exponents`, by operations that are exact on any device."""
    if case.target == "float32":
        return bits_of(x)
    format, n = reference.format_of(case.target), _ROUNDINGS[case.rounding](x)
    magnitude = (jnp.abs(n) - jnp.floor(jnp.abs(n) * 2.0**-32) * 2.0**32).astype(jnp.uint32)
    codes = jnp.where(n < 0, -magnitude, magnitude) & np.uint32(2**format.bits - 1)
    if case.overflow == "wrap":
        return codes
    codes = jnp.where(n <= float(format.low), np.uint32(format.low % 2**32), codes)
    return jnp.where(n >= float(format.high), np.uint32(format.high), codes)


def wrong_binades(case: Case, binades: Sequence[int] = range(BINADES)) -> list[int]:
    starts, _ = steps(case)
    firsts = np.arange(BINADES) * BINADE
    points = np.unique(np.concatenate([starts, starts[1:] - 1, firsts])).astype(np.uint32)
    dense = dense_exponents(case)

    def survey(found: jax.Array, binade: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Notes the results at `points`, and counts the steps, or the misses of a closed form."""
        x = lax.bitcast_convert_type(binade * BINADE + lax.iota(jnp.uint32, BINADE), jnp.float32)
        y = bits_of(lax.optimization_barrier(case.actual(lax.optimization_barrier(x))))
        count = jnp.sum(y[1:] != y[:-1])
        if dense:
            assert isinstance(case, Cast)
            is_dense = (dense.start <= binade % 256) & (binade % 256 < dense.stop)
            count = jnp.where(is_dense, jnp.sum(y != closed_form(case, x)), count)
        return jnp.where(points // BINADE == binade, y[points % BINADE], found), count

    found, counts = lax.scan(survey, np.zeros_like(points), np.array(binades, np.uint32))
    inner_steps = np.bincount(starts[starts % BINADE != 0] // BINADE, minlength=BINADES)
    missed = set(points[np.asarray(found) != case.expected(floats(points))] // BINADE)
    return [
        binade
        for binade, count in zip(binades, counts.tolist(), strict=True)
        if (count if binade % 256 in dense else count != inner_steps[binade] or binade in missed)
    ]


def main() -> int:
    # Compiling takes most of the time, so several processes share the device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    cases, start, wrong = (*QUANTIZERS, *CASTS), time.monotonic(), 0
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, 8), multiprocessing.get_context("spawn")
    ) as p:
        results = tqdm(p.map(wrong_binades, cases), total=len(cases), mininterval=10)
        for case, binades in zip(cases, results, strict=True):
            if binades:
                wrong += 1
                results.write(f"WRONG: {case}, under the signs and exponents {binades}")
    print(
        f"{len(CASTS)} casts and {len(QUANTIZERS)} quantizers on {jax.devices()[0].device_kind}, "
        f"jax {jax.__version__}: {wrong} wrong, {time.monotonic() - start:.0f} s"
    )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
