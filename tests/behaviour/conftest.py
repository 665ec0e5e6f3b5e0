"""A cheaper fixture than `backend`, for behaviour that no instruction set can change."""

import jax
import pytest

import jaxquant as jq


@pytest.fixture(params=["jax", "kernel"])
def either_backend(request):
    """Runs the test on the JAX backend and on the fastest kernel, with `strict=True`."""
    chosen = request.config.getoption("backend") or jq.available_backends()
    names = [
        name
        for name in jq.available_backends()
        if name in chosen and (name == "jax") == (request.param == "jax")
    ]
    if not names or (request.param == "kernel" and jax.default_backend() != "cpu"):
        pytest.skip(f"no {request.param} backend is available and chosen")
    with jq.use_backend(names[-1], strict=True):
        yield names[-1]
