import jax
import pytest


@pytest.fixture(autouse=True)
def _at_the_highest_precision():
    """These tests hold the error bound. tests/backends/xla covers what the default allows."""
    with jax.default_matmul_precision("highest"):
        yield
