"""Very large arrays, and very many calls."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from effort import thorough_only
from handler_calls import CALLERS

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

STATM = Path("/proc/self/statm")


@thorough_only
@pytest.mark.parametrize("scheme", [jq.Scheme("int4", block_size=32), jq.Scheme("uint8", axis=1)])
def test_more_than_2_to_the_31_elements(scheme):
    """It takes about 11 GB. Rows repeat with a period of 7, so a wrapped index would show."""
    rows = np.random.default_rng(0).standard_normal((7, 4096)).astype(jnp.bfloat16)
    x = jnp.tile(rows, (2**31 // rows.size + 2, 1))
    assert x.size > 2**31 + rows.size

    def assert_repeats(large, small):
        periods = np.asarray(large).reshape(-1, *small.shape)
        for index in 0, len(periods) // 2, -2, -1:
            assert_same_bits(periods[index], small)

    assert_repeats(jq.cast(x, "int8"), jq.cast(rows, "int8"))
    q, small = jq.quantize(x, scheme), jq.quantize(rows, scheme)
    del x
    assert_repeats(q.data, small.data)
    assert_repeats(jq.dequantize(q), jq.dequantize(small))
    assert_repeats(q @ rows[0], small @ rows[0])


@thorough_only
@pytest.mark.skipif(not STATM.exists(), reason="it reads Linux's /proc")
def test_memory_stays_flat():
    large = jnp.ones(1 << 18)
    every_handler = jax.jit(lambda x: ([call() for call in CALLERS.values()], jq.cast(x, "int8")))

    def resident_bytes_after(calls):
        for _ in range(calls):
            jax.block_until_ready(every_handler(large))
        return int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    start = resident_bytes_after(5_000)
    # The smallest leak, one allocation a call, would be 3.2 MB.
    assert resident_bytes_after(100_000) - start < 2_000_000
