"""Seeded inputs."""

import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=8)
def _normal(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    """Standard normal float32 values. They are shared between cases: do not write to them."""
    return _normal(math.prod(shape), seed).reshape(shape)


def square(size: int) -> tuple[int, int]:
    """The squarest shape with 2^size values."""
    return 1 << size // 2, 1 << (size + 1) // 2
