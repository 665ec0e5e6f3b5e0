"""Quantized arrays of every kind, for hypothesis to move."""

import math
from typing import NamedTuple

import jax
import numpy as np
from effort import THOROUGH
from hypothesis import given, note, settings
from hypothesis import strategies as st
from operations import normal

import jaxquant as jq
from jaxquant import Codebook, Scheme

FORMATS = [
    {"format": "int8"},
    {"format": "uint4", "scale_dtype": "float16"},
    {"format": "float8_e4m3fn", "scale_dtype": "bfloat16"},
    {"format": "int2", "symmetric": False},
    {"format": "int3", "narrow_range": True},
    {"format": "uint5", "symmetric": True},
    {"format": "float6_e3m2fn", "scale_dtype": "float8_e8m0fnu"},
    {"format": "uint12", "convention": "torch"},
    {"format": Codebook([-1, 0, 2])},
    {"format": "nf4"},
    {"format": "nvfp4"},
    {"format": "uint5", "offset": True, "dense": True},
]
# These decline any move that would take a word apart.
TRELLISES = [{"format": f"trellis{bits}"} for bits in (2, 3, 4)]


class Case(NamedTuple):
    """`x`, quantized and then transposed."""

    x: np.ndarray
    scheme: Scheme
    order: list[int]

    def __repr__(self):
        return f"Case({self.x.shape}, {self.scheme}, {self.order})"

    @property
    def shape(self):
        return self.x.transpose(self.order).shape

    @property
    def groups(self):
        """How many neighbours share a scale along each axis."""
        axes = np.atleast_1d(() if self.scheme.axis is None else self.scheme.axis)
        sizes = np.ones(self.x.ndim, int) if self.scheme.block_size else np.array(self.x.shape)
        sizes[axes.astype(int)] = self.scheme.block_size or 1
        return sizes[self.order].tolist()

    @property
    def codes_in_whole_bytes(self):
        bits = self.scheme._code_format.bits
        fewest = {2: 4, 3: 2, 4: 2, 5: 4, 6: 4}.get(bits, 1)
        fewest = 8 if self.scheme.dense else fewest
        fewest = 32 if self.scheme._is_trellis else fewest
        return [fewest if axis == self.x.ndim - 1 else 1 for axis in self.order]

    def quantize(self, x):
        return jq.quantize(x, self.scheme).transpose(self.order)


def for_some(count):
    """Runs a test with `count` sources of random numbers. Each run takes a compilation."""
    limit = settings(max_examples=count * (25 if THOROUGH else 1))
    return lambda test: limit(given(random=st.randoms(use_true_random=True))(test))


def run(function, *arguments):
    """Under `jit`, with the least effort that XLA can make."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def any_case(random, formats=FORMATS):
    """Per tensor, per axis, or in blocks or tiles that may be ragged."""
    ndim, options = random.choice([1, 2, 2, 3, 3, 4]), random.choice(formats)
    shape = random.choices([1, 2, 3, 4, 6, 8, 12], k=ndim)
    if options in TRELLISES:
        # After a wrong move, the axis before the last would pass for words too.
        shape[-2:] = random.choices([32, 64], k=min(ndim, 2))
    in_blocks = options["format"] in ("nf4", "nvfp4") or random.random() < 0.5
    axes = sorted(random.sample(range(ndim), random.randint(in_blocks, 2 if ndim > 1 else 1)))
    sizes = [8, 32, 48] if options in TRELLISES else [2, 3, 4, 8]
    blocks = random.choices(sizes, k=len(axes)) if in_blocks else None
    order = random.sample(range(ndim), ndim) if random.random() < 0.6 else list(range(ndim))
    # Magnitudes vary, so that even scales that are powers of two tell the groups apart.
    x = normal(*shape) * np.exp2(2 * normal(*shape, seed=1))
    case = Case(x, Scheme(**options, axis=axes or None, block_size=blocks), order)
    note(case)
    return case


def whole_slice(random, case, axis):
    """A slice that cuts no group and no byte."""
    length, unit = case.shape[axis], math.lcm(case.groups[axis], case.codes_in_whole_bytes[axis])
    start, stop = sorted(random.sample([*range(0, length, unit), length], 2))
    is_free = unit == 1 and random.random() < 0.3
    return slice(stop - 1, None, -2) if is_free else slice(start, stop)
