"""GPTQ and AWQ, and AutoRound, whose tensors are those of either.

GPTQ, as AutoGPTQ and GPTQModel store it:

    qweight  int32    [in * bits / 32, out]      A stream down each column.
    qzeros   int32    [groups, out * bits / 32]  A stream along each row. Version 1 subtracts one.
    scales   float16  [groups, out]
    g_idx    int32    [in]                       The group of each input.

AWQ in its GEMM layout, where each word holds eight outputs in the order 0 2 4 6 1 3 5 7:

    qweight  int32    [in, out / 8]
    qzeros   int32    [groups, out / 8]
    scales   float16  [groups, out]
"""

import math

import numpy as np

from jaxquant._io import streams
from jaxquant._io.architectures import in_float_shape, is_input_embedding
from jaxquant._io.deferred import Deferred
from jaxquant._io.safetensors.overrides import settings_by_module
from jaxquant._io.safetensors.parts import (
    FLOATS,
    Parts,
    Weights,
    described,
    sources_of,
    zero_points,
)
from jaxquant._io.settings import Config, Settings
from jaxquant._io.weights import in_groups, integer_codes, qarray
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
# The nibble of its word in which each output lies.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_AWQ_CHOICES = {
    **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    "pack_dtype": ("int32",),
    "data_type": ("int",),
}
# The layout of each of AutoRound's `packing_format`s.
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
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


def read_awq(parts: Parts, config: Config) -> Weights:
    # Every other backend is a kernel.
    if config.quantization.get("backend") == "llm-awq":
        raise config.quantization.refusal("backend", "only the layout 'gemm' can be read")
    names = parts.stems(".qweight")
    modules = settings_by_module(config.quantization, names, ("zero_point",), _AWQ_CHOICES)
    for module, settings in modules.items():
        yield (
            f"{module}.weight",
            in_float_shape(module, _awq_weight(parts, module, settings), config),
        )
    for module in parts.stems(".scales"):
        if f"{module}.qzeros" not in parts:
            raise ValueError(
                f"AWQ divides the result of {module!r} by the tensor '{module}.scales', which the "
                f"float model does not do. Without that the next weight is wrong, so such a "
                f"checkpoint cannot be read."
            )


def _awq_weight(parts: Parts, module: str, settings: Settings) -> QArray:
    settings.choice("bits", (4,), 4)
    words = parts.take(f"{module}.qweight", ("int32",))
    *stack, inputs, columns = words.shape
    if inputs % 2:
        raise ValueError(f"AWQ needs an even number of inputs, but {module!r} has {inputs}.")
    shape, size = (*stack, 8 * columns, inputs), settings.size("group_size", 128, whole=inputs)
    scheme, groups = in_groups("uint4", size, shape), -(-inputs // size)
    why = described(scheme, shape)
    scale = parts.take(f"{module}.scales", FLOATS, (*stack, groups, 8 * columns), why)
    zeros = parts.take(f"{module}.qzeros", ("int32",), (*stack, groups, columns), why)
    data = words.transposed(_awq_rows, (2, 1), (8, 1), dtype=np.uint8)
    zero_point = zeros.transposed(_awq_zero_points, (1, 1), (8, 1), dtype=np.uint8)
    return qarray(scheme, shape, scale.dtype, data, scale.transposed(), zero_point)


def _awq_rows(words: np.ndarray) -> np.ndarray:
    pairs = len(words) // 2
    # Each byte then holds two inputs of one output. Nibble j of byte 2a + b was output 4b + 2j + a.
    swapped = streams.swap_fields(words.view(np.uint8), 4).reshape(pairs, 2, -1, 2, 2)
    return swapped.transpose(2, 4, 1, 3, 0).reshape(-1, pairs)


def _awq_zero_points(words: np.ndarray) -> np.ndarray:
    nibbles = streams.unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
    return nibbles[..., _NIBBLES].reshape(len(words), -1).T


def read_auto_round(parts: Parts, config: Config) -> Weights:
    settings = config.quantization
    layout = _PACKINGS[settings.choice("packing_format", _PACKINGS)]
    settings.choice("checkpoint_format", (layout,), layout)
    values = settings.values | {"packing_format": None, "checkpoint_format": layout}
    read = read_awq if layout == "gemm" else read_gptq
    return read(parts, config._replace(quantization=settings._replace(values=values)))
