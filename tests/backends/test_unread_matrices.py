"""A kernel leaves alone the matrices that no input picks. Linux knows which pages it has read."""

import ctypes
import mmap
import sys

import jax
import numpy as np
import pytest

import jaxquant as jq


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about pages")
@pytest.mark.parametrize("activations", [None, "int8"])
def test_the_pages_of_empty_groups_stay_untouched(on_the_fastest_kernel, activations):
    memory = mmap.mmap(-1, 4 << 20, mmap.MAP_SHARED)
    codes = np.frombuffer(memory, np.int8).reshape(4, 1024, 1024)

    def shares_read():
        pages = np.zeros(len(memory) // mmap.PAGESIZE, np.uint8)
        size = ctypes.c_size_t(len(memory))
        assert ctypes.CDLL(None).mincore(codes.ctypes, size, pages.ctypes) == 0
        return (pages & 1).reshape(4, -1).mean(1).round(1).tolist()

    @jax.jit
    def product(x, codes, sizes):
        q = jq.QArray.from_codes(codes, "int8", 1.0)
        return jq.ragged_dot(x, q.mT, sizes, activations=activations)

    in_place = jax.dlpack.from_dlpack(codes, copy=False)
    if any(shares_read()):
        pytest.skip("this system does not tell which pages were read")
    product(np.ones((24, 1024), np.float32), in_place, np.int32([1, 0, 20, 0])).block_until_ready()
    assert shares_read() == [1, 0, 1, 0]
