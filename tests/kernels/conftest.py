import jax
import pytest

import jaxquant as jq
from jaxquant._backends.cpu.library import library


@pytest.fixture(autouse=True)
def on_the_fastest_kernel():
    if library().failure or jax.default_backend() != "cpu":
        pytest.skip(library().failure or "the default device is not a CPU")
    with jq.use_backend("auto", strict=True):
        yield
