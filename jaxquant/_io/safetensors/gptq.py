"""GPTQ, as AutoGPTQ and GPTQModel store it.

qweight  int32    [in * bits / 32, out]      A stream down each column.
qzeros   int32    [groups, out * bits / 32]  A stream along each row. Version 1 subtracts one.
scales   float16  [groups, out]
g_idx    int32    [in]                       The group of each input.
"""

import math

import numpy as np

from jaxquant._io import streams
from jaxquant._io.deferred import Deferred
from jaxquant._io.safetensors.config import Config, Settings
from jaxquant._io.safetensors.modules import in_float_shape, is_input_embedding
from jaxquant._io.safetensors.overrides import settings_by_module
from jaxquant._io.safetensors.parts import (
    FLOATS,
    Parts,
    Weights,
    described,
    in_groups,
    integer_codes,
    qarray,
    sources_of,
    zero_points,
)
from jaxquant._types.qarray import QArray

_VERSIONS = ("gptq", "gptq_v2")
_CHOICES = {
    "checkpoint_format": _VERSIONS,
    "format": _VERSIONS,
    "pack_dtype": ("int32",),
    "data_type": ("int",),
    "is_marlin_format": (False,),
    "awq_gemm_checkpoint": (False,),
}


def read_gptq(parts: Parts, config: Config) -> Weights:
    modules = settings_by_module(config.quantization, parts.stems(".qweight"), (), _CHOICES)
    for module, settings in modules.items():
        q = _weight(parts, module, settings)
        # GPTQModel packs an embedding as the layer whose inputs are the tokens.
        is_table = is_input_embedding(module, q.shape[-1], config)
        yield f"{module}.weight", q.mT if is_table else in_float_shape(module, q, config)


def _weight(parts: Parts, module: str, settings: Settings) -> QArray:
    is_version_1 = settings.choice("checkpoint_format", _VERSIONS, "gptq") == "gptq"
    bits = settings.choice("bits", (2, 3, 4, 8))
    words = parts.take(f"{module}.qweight", ("int32",))
    *stack, height, outputs = words.shape
    shape = (*stack, outputs, inputs := _inputs(parts, module, height, bits))
    size = settings.size("group_size", -1, whole=inputs)
    scheme, groups = in_groups(f"uint{bits}", size, shape, dense=True), -(-inputs // size)
    why = described(scheme, shape)
    scale = parts.take(f"{module}.scales", FLOATS, (*stack, groups, outputs), why)
    zeros: Deferred = parts.take(
        f"{module}.qzeros", ("int32",), (*stack, groups, streams.words_for(outputs, bits)), why
    )
    if is_version_1:
        zeros = zeros.converted(lambda rows: _plus_one(rows, bits), zeros.shape[-1])
    # Configs that were written by hand claim `sym` falsely, so the zero points decide.
    if settings.get("sym", True) and _are_centred(zeros.part(), outputs, bits):
        scheme, zero_point = in_groups(f"int{bits}", size, shape, dense=True), None
    else:
        zero_point = zero_points(zeros, outputs, bits)
    if settings.get("desc_act") and size < inputs and f"{module}.g_idx" not in parts:
        raise settings.refusal("desc_act", f"the checkpoint lacks the tensor '{module}.g_idx'")
    sources = sources_of(parts, f"{module}.g_idx", inputs, size)
    stream = words.transposed(_as_rows, (1, 1), (1, 4), dtype=np.uint8)
    data = integer_codes(stream, inputs, scheme, sources)
    return qarray(scheme, shape, scale.dtype, data, scale.transposed(), zero_point, None, sources)


def _inputs(parts: Parts, module: str, height: int, bits: int) -> int:
    """The last word of a column may be padded, as for GPT-2's 50,257 tokens."""
    count = math.prod(parts[name].shape) if (name := f"{module}.g_idx") in parts else 0
    return count if streams.words_for(count, bits) == height else height * 32 // bits


def _as_rows(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words.T).view(np.uint8)


def _plus_one(words: np.ndarray, bits: int) -> np.ndarray:
    """Undoes what GPTQModel does, under which a zero point of 0 borrows from its neighbour."""
    if bits == 3:
        codes = streams.unpack(words, 3, -(-words.shape[1] * 32 // 3)) + 1
        return streams.pack(codes, 3)[:, : 4 * words.shape[1]].view(words.dtype)
    return words + 0xFFFFFFFF // ((1 << bits) - 1)


def _are_centred(words: np.ndarray, outputs: int, bits: int) -> bool:
    middles = streams.top_bits(outputs, bits)[0]
    return bool((words.view(np.uint8)[..., : len(middles)] == middles).all())
