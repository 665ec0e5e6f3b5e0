import shutil

import pytest
from cuda_emulator import emulate

import jaxquant as jq
from jaxquant._backends.choice import use_kernels
from jaxquant._backends.cuda.backend import CudaBackend
from jaxquant._backends.cuda.library import why_no_cuda


@pytest.fixture(params=("cuda+emulated", "cuda"))
def cuda(request):
    """Runs the test on the cuda backend's kernels, emulated and on a GPU. Nothing may fall back."""
    if request.param == "cuda":
        if failure := why_no_cuda():
            pytest.skip(f"cuda: {failure}")
        context = jq.use_backend("cuda", strict=True)
    else:
        if not why_no_cuda() or not shutil.which("c++"):
            pytest.skip("emulation is for a machine with a C++ compiler and no GPU")
        context = use_kernels("cuda", CudaBackend(emulate, "cpu"), strict=True)
    with context:
        yield request.param
