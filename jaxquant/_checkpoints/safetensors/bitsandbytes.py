"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, so they may span rows.

    weight                                uint8    [out * in / 2, 1]  First code in the high nibble.
    weight.quant_map                      float32  [16]
    weight.absmax                         float32  [blocks]
    weight.quant_state.bitsandbytes__nf4  uint8    JSON

Under double quantization `absmax` holds bytes, and the scale of block b is

    nested_quant_map[absmax[b]] * nested_absmax[b // 256] + nested_offset
"""

import math

import numpy as np

from jaxquant._checkpoints.deferred import Deferred, computed
from jaxquant._checkpoints.safetensors.config import Config, Settings, float_type, parse_json
from jaxquant._checkpoints.safetensors.parts import FLOATS, Parts, Weights, qarray
from jaxquant._types.formats import Codebook
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT32
from jaxquant._types.presets import NF4
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

STATE = ".quant_state.bitsandbytes__"


def read_bitsandbytes(parts: Parts, config: Config) -> Weights:
    if names := parts.stems(".SCB"):
        raise ValueError(
            f"{names[0]!r} is in bitsandbytes' 8-bit format, LLM.int8, but only its 4-bit formats "
            f"can be read."
        )
    for key in [name for name in parts if STATE in name]:
        state = parse_json(parts.pop(key).part().tobytes(), repr(key), f"The tensor {key!r}")
        name = key.partition(STATE)[0]
        yield name, _weight(parts, name, state)


def _weight(parts: Parts, name: str, state: Settings) -> QArray:
    state.choice("quant_type", ("nf4", "fp4"))
    dtype = float_type(state.choice("dtype", FLOATS))
    assert dtype is not None
    shape, block = state.sizes("shape"), state.size("blocksize")
    if len(shape) < 2 or shape[-1] % 2:
        raise state.refusal("shape", "only matrices whose rows fill whole bytes can be read")
    # For FSDP, the bytes may be stored under the model's float type.
    stored = parts.take(name, ("uint8", "int8", *FLOATS))
    if 2 * math.prod(stored.shape) * stored.dtype.itemsize != math.prod(shape):
        raise state.refusal("shape", f"{name!r} holds {stored.dtype} in the shape {stored.shape}")
    codebook, indices = _table(parts, f"{name}.quant_map", 16)
    data: Deferred = stored.viewed(np.uint8, (*shape[:-1], shape[-1] // 2))
    if (indices == np.arange(16)).all():
        data = data.converted(lambda rows: rows * 16 | rows >> 4)
    else:
        data = data.converted((indices[:, None] | indices[None] << 4).ravel().take)
    # Blocks that span rows are cut into equal ones that do not.
    size = math.gcd(block, shape[-1])
    groups = (*shape[:-1], shape[-1] // size)
    scheme = Scheme("nf4" if codebook == NF4 else codebook, block_size=size)
    return qarray(scheme, shape, dtype, data, _scale(parts, name, state, groups, block // size))


def _scale(
    parts: Parts, name: str, state: Settings, groups: Shape, repeats: int
) -> Deferred | QArray:
    """The scales in the shape `groups`, where `repeats` neighbours have the same."""
    blocks = -(-math.prod(groups) // repeats)
    why = f"a weight in {blocks} blocks"
    if state.get("nested_blocksize") is None:
        return _spread(parts.take(f"{name}.absmax", ("float32",), (blocks,), why), groups, repeats)

    nested = state.size("nested_blocksize")
    if type(offset := state.get("nested_offset")) not in (float, int):
        raise state.refusal("nested_offset", "must be a number")
    codes = parts.take(f"{name}.absmax", ("uint8",), (blocks,), why)
    scale = parts.take(f"{name}.nested_absmax", ("float32",), (-(-blocks // nested),), why)
    codebook, indices = _table(parts, f"{name}.nested_quant_map", 256)
    size = math.gcd(nested * repeats, groups[-1])
    if size == 1:
        # No two groups of a row share a second scale, so plain scales are smaller.
        values = np.array(codebook.values, FLOAT32)[indices]

        def expanded() -> np.ndarray:
            factors = scale.part()[np.arange(blocks) // nested]
            return values[codes.part()] * factors + np.float32(offset)

        return _spread(computed((blocks,), FLOAT32, expanded), groups, repeats)
    return qarray(
        Scheme(codebook, block_size=size, offset=True),
        groups,
        FLOAT32,
        _spread(codes, groups, repeats).converted(indices.take),
        _spread(scale, (*groups[:-1], groups[-1] // size), nested * repeats // size),
        computed((1,) * len(groups), FLOAT32, lambda: np.array(offset, FLOAT32)),
    )


def _spread(vector: Deferred, shape: Shape, repeats: int) -> Deferred:
    def repeated() -> np.ndarray:
        count = math.prod(shape)
        return np.repeat(vector.part(), min(repeats, count))[:count]

    return computed(shape, vector.dtype, repeated)


def _table(parts: Parts, name: str, size: int) -> tuple[Codebook, np.ndarray]:
    """The table in order, and the index that each stored code has in that."""
    values = parts.take(name, ("float32",), (size,), "bitsandbytes").part()
    entries, indices = np.unique(values, return_inverse=True)
    if len(entries) <= size // 2 or not np.isfinite(entries).all():
        raise ValueError(f"The tensor {name!r} is no table of distinct, finite values.")
    return Codebook(entries), indices.astype(np.uint8)
