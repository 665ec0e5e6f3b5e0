"""A small matrix, and a scheme of each kind to hold it."""

import numpy as np
import pytest
from operations import normal

import jaxquant as jq
from jaxquant import Codebook, Scheme

W = normal(10, 35)
SCHEMES = [
    Scheme("uint8", axis=0),
    Scheme("int3", axis=1, narrow_range=True),
    Scheme("uint12", block_size=(4, 16), scale_dtype="bfloat16"),
    Scheme("mxfp8", axis=0, block_size=4),
    Scheme("mxfp6_e3m2"),
    Scheme("nvfp4", axis=0, block_size=4),
    Scheme(Codebook([-1, 0, 2]), block_size=8),
]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: str(scheme)[7:20])


def values(q):
    return np.asarray(jq.dequantize(q))
