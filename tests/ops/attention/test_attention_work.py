"""What the kernel reads, and how it shares its work, by its own counts."""

import ctypes
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from attention_cases import normal
from bits import assert_same_bits

import jaxquant as jq
from jaxquant._backends.cpu.library import library

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

S = 4096
POSITIONS = np.arange(S)


def count(what, length, heads=3, group=3, positions=S, **options):
    cache = np.zeros((positions, heads, 16), np.float32)
    query = np.zeros((length, heads * group, 16), np.float32)
    jq.dot_product_attention(query, cache, cache, **options).block_until_ready()
    counts = library().handle.jaxquant_latest_attention_counts
    counts.restype = ctypes.c_char_p
    return int(counts().split()[("shares", "tiles").index(what)])


def added(mask, lowest):
    return np.where(mask, 0, lowest).astype(np.float32)


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, 64),
        ({"is_causal": True}, 1),
        ({"local_window_size": (-1024, 1100)}, 2),
        ({"key_value_seq_lengths": [65]}, 2),
        ({"mask": POSITIONS <= 64}, 2),
        ({"mask": (POSITIONS < 4) | (POSITIONS >= 4000)}, 3),
        *(({"bias": added(POSITIONS <= 64, low)}, 2) for low in (-np.inf, -3e38, -1e9)),
    ],
)
def test_masked_tiles_are_not_read(options, tiles, length):
    assert count("tiles", length, **options) == 3 * tiles


@pytest.mark.parametrize(
    ("length", "heads", "group", "positions"),
    [(1, 3, 3, S), (1, 8, 4, 1024), (1, 1, 8, 2 * S), (16, 8, 4, 2048), (512, 3, 3, 512)],
)
def test_there_is_work_for_64_threads(length, heads, group, positions):
    assert count("shares", length, heads, group, positions) >= 64


def test_the_start_of_a_long_cache_is_not_cut_into_parts():
    assert count("shares", 1, mask=POSITIONS <= 64) == 3


def test_nothing_is_copied():
    cache = jq.quantize(np.zeros((3, S, 64), np.float32), jq.Scheme("int4", axis=(0, 1)))

    def attention(query, cache):
        cache = cache.transpose(1, 0, 2)
        return jq.dot_product_attention(query, cache, cache, is_causal=True)

    compiled = jax.jit(attention).lower(normal(128, 9, 64), cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def work():
    key, value = normal(1500, 3, 64, seed=1), normal(1500, 3, 64, seed=2)
    options = {1: {}, 30: {}, 700: {"is_causal": True}}
    return [jq.dot_product_attention(normal(t, 9, 64), key, value, **options[t]) for t in options]


@pytest.mark.parametrize("threads", ["1", "64"])
def test_any_number_of_threads_gives_the_same_bits(threads, tmp_path, on_the_fastest_kernel):
    command = [sys.executable, __file__, tmp_path / "results", on_the_fastest_kernel]
    # NPROC sizes XLA's pool.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NPROC": threads}
    subprocess.run(command, env=environment, check=True, timeout=600)
    with np.load(tmp_path / "results.npz") as results:
        for pair in zip(results.values(), work(), strict=True):
            assert_same_bits(*pair)


if __name__ == "__main__":
    with jq.use_backend(sys.argv[2], strict=True):
        np.savez(sys.argv[1], *work())
