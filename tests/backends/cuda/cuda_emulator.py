"""Runs the launches of the cuda backend on the CPU, from the kernels' own source."""

import ctypes
import mmap
import subprocess
import tempfile
import threading
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np

HERE = Path(__file__).parent
SOURCE = """
#include "cuda/{header}.h"
extern "C" __attribute__((visibility("default")))
bool launch(const int64_t* grid, const void* job, size_t size) {{
  return emulated::launch({kernel}, grid, job, size);
}}
"""
FLAGS = "-std=c++17 -Og -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden -shared -fPIC"
_one_at_a_time = threading.Lock()


def emulate(launch):
    """Stands in for `on_gpu`."""
    results = [jax.ShapeDtypeStruct(*result) for result in launch.results.values()]
    places = [*launch.operands, *launch.results]
    run = partial(_run, _compiled(launch.kernel), launch.grid, launch.numbers, places, results)
    return jax.pure_callback(run, results, *launch.operands.values())


@cache
def _compiled(kernel):
    source = SOURCE.format(kernel=kernel, header="matmul" if "matmul" in kernel else "calibrate")
    includes = f"-I{HERE / 'emulated'}", f"-I{HERE.parents[2] / 'ffi'}"
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", *FLAGS.split(), *includes, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=source, text=True, check=True)
        function = ctypes.CDLL(f"{folder}/kernel.so").launch
    function.restype = ctypes.c_bool
    return function


def _run(function, grid, numbers, places, results, *operands):
    # Bits that are all ones are NaN, which shows a result that was not written.
    blanks = [np.full((*r.shape, r.dtype.itemsize), 255, np.uint8).view(r.dtype) for r in results]
    arrays = [_guarded(np.asarray(array)) for array in (*operands, *blanks)]
    job = numbers.copy()
    job[places] = [array.ctypes.data for array in arrays]
    with _one_at_a_time:
        has_ended = function(grid.ctypes, job.ctypes, ctypes.c_size_t(job.nbytes))
    assert has_ended, "The job has the wrong size, or some threads never reach a barrier."
    return [array[..., 0].copy() for array in arrays[len(operands) :]]


def _guarded(array):
    """A copy, aligned to 16 bytes, that ends at a page which cannot be touched."""
    size = -(-array.nbytes // 16) * 16
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0
    assert ctypes.CDLL(None).mprotect(*guard) == 0
    copy = memory[end - size :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
