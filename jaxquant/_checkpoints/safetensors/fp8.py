"""FP8 weights, with a scale for each tile, as DeepSeek and Qwen publish them, or each tensor.

weight            fp8      [out, in]
weight_scale_inv  float32  [ceil(out / 128), ceil(in / 128)]    It multiplies, despite its name.
"""

import math

import numpy as np

from jaxquant._checkpoints.safetensors.config import Config
from jaxquant._checkpoints.safetensors.parts import FLOATS, FP8, Parts, Weights, qarray
from jaxquant._types.names import FLOAT32
from jaxquant._types.scheme import Scheme


def read_fp8(parts: Parts, config: Config) -> Weights:
    settings = config.quantization
    names = {name for name, tensor in parts.items() if tensor.dtype.name in FP8}
    names.update(parts.stems("_scale_inv"))
    for name in sorted(names):
        codes = parts.take(name, FP8)
        scale_name = f"{name}_scale" if f"{name}_scale" in parts else f"{name}_scale_inv"
        # The shapes alone cannot tell the tile, since those at the edges may be short.
        if settings.get("weight_block_size") is not None:
            scheme = Scheme(codes.dtype, block_size=settings.sizes("weight_block_size", 2))
        else:
            count = math.prod(parts[scale_name].shape) if scale_name in parts else 1
            # One scale, one for each expert, or one for each row.
            axes = 0 if count == 1 else codes.ndim - 1 - (count == math.prod(codes.shape[:-2]))
            scheme = Scheme(codes.dtype, axis=tuple(range(axes)))
        scale = parts.take_groups(scale_name, (*FLOATS, "float8_e8m0fnu"), scheme, codes.shape)
        dtype = FLOAT32 if config.dtype is None else config.dtype
        yield name, qarray(scheme, codes.shape, dtype, codes.viewed(np.uint8), scale)
