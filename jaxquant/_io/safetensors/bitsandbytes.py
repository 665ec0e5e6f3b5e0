"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, so they may span rows.

    weight                                uint8    [out * in / 2, 1]  First code in the high nibble.
    weight.quant_map                      float32  [16]
    weight.absmax                         float32  [blocks]
    weight.quant_state.bitsandbytes__nf4  uint8    JSON

Under double quantization `absmax` holds bytes, and the scale of block b is

    nested_quant_map[absmax[b]] * nested_absmax[b // 256] + nested_offset

GPTQModel names them `weight_absmax` and so on, and the JSON `weight_quant_state`.
"""

import math

import numpy as np

from jaxquant._io.architectures import in_float_shape
from jaxquant._io.deferred import Deferred, computed
from jaxquant._io.safetensors.overrides import settings_by_module
from jaxquant._io.safetensors.parts import FLOATS, Parts, Weights
from jaxquant._io.settings import Config, Settings, float_type
from jaxquant._io.text import check_json_size, parse_json
from jaxquant._io.weights import qarray
from jaxquant._types.formats import Codebook
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT32
from jaxquant._types.presets import NF4
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

STATE = ".quant_state.bitsandbytes__"
_GPTQMODEL_STATE = "_quant_state"
# Each weight's own state says what these do.
_KNOWN = (
    *("load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_quant_type"),
    *("bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"),
    *("llm_int8_threshold", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
    *("block_size", "compress_statistics"),
    *("bnb_quant_type", "bnb_block_size", "bnb_compress_statistics"),
)
_CHOICES = dict.fromkeys(("format", "checkpoint_format"), ("nf4", "fp4", "bitsandbytes"))
_OF_STATE = (
    *("quant_type", "dtype", "shape", "blocksize"),
    *("nested_blocksize", "nested_dtype", "nested_offset"),
)


def read_bitsandbytes(parts: Parts, config: Config) -> Weights:
    if names := parts.stems(".SCB") + parts.stems(".weight_scb"):
        raise ValueError(
            f"{names[0]!r} is in bitsandbytes' 8-bit format, LLM.int8, but only its 4-bit formats "
            f"can be read."
        )
    keys = {key.partition(STATE)[0]: (key, ".") for key in parts if STATE in key}
    keys |= {name: (name + _GPTQMODEL_STATE, "_") for name in parts.stems(_GPTQMODEL_STATE)}
    modules = {name: name.removesuffix(".weight") for name in keys}
    settings_by_module(config.quantization, modules.values(), _KNOWN, _CHOICES)
    for name, (key, joint) in keys.items():
        q = _weight(parts, name, name + joint, _state(parts, key))
        yield name, in_float_shape(modules[name], q, config)


def _state(parts: Parts, key: str) -> Settings:
    tensor, subject = parts.pop(key), f"The tensor {key!r}"
    check_json_size(tensor.nbytes, subject)
    state = Settings(parse_json(tensor.part().tobytes(), subject), repr(key))
    state.check_known(_OF_STATE)
    state.choice("nested_dtype", ("float32",), "float32")
    return state


def _weight(parts: Parts, name: str, prefix: str, state: Settings) -> QArray:
    state.choice("quant_type", ("nf4", "fp4"))
    dtype = float_type(state.choice("dtype", FLOATS))
    assert dtype is not None
    shape, block = state.sizes("shape"), state.size("blocksize")
    if len(shape) < 2 or shape[-1] % 2:
        raise state.refusal("shape", "only matrices whose rows fill whole bytes can be read")
    # For FSDP, the bytes may be stored under the model's float type.
    stored = parts.take(name, ("uint8", "int8", *FLOATS))
    if 2 * stored.nbytes != math.prod(shape):
        raise state.refusal("shape", f"{name!r} holds {stored.dtype} in the shape {stored.shape}")
    codebook, indices = _table(parts, f"{prefix}quant_map", 16)
    data: Deferred = stored.viewed(np.uint8, (*shape[:-1], shape[-1] // 2))
    if (indices == np.arange(16)).all():
        data = data.converted(lambda rows: rows * 16 | rows >> 4)
    else:
        data = data.converted((indices[:, None] | indices[None] << 4).ravel().take)
    # Blocks that span rows are cut into equal ones that do not.
    size = math.gcd(block, shape[-1])
    groups = (*shape[:-1], shape[-1] // size)
    scheme = Scheme("nf4" if codebook == NF4 else codebook, block_size=size)
    return qarray(scheme, shape, dtype, data, _scale(parts, prefix, state, groups, block // size))


def _scale(
    parts: Parts, prefix: str, state: Settings, groups: Shape, repeats: int
) -> Deferred | QArray:
    """The scales in the shape `groups`, where `repeats` neighbours have the same."""
    blocks = -(-math.prod(groups) // repeats)
    why = f"a weight in {blocks} blocks"
    if state.get("nested_blocksize") is None:
        return _spread(parts.take(f"{prefix}absmax", ("float32",), (blocks,), why), groups, repeats)

    nested = state.size("nested_blocksize")
    if type(offset := state.get("nested_offset")) not in (float, int):
        raise state.refusal("nested_offset", "must be a number")
    codes = parts.take(f"{prefix}absmax", ("uint8",), (blocks,), why)
    scale = parts.take(f"{prefix}nested_absmax", ("float32",), (-(-blocks // nested),), why)
    codebook, indices = _table(parts, f"{prefix}nested_quant_map", 256)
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
