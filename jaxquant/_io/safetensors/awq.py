"""AWQ in its GEMM layout. Each word holds eight outputs, in the order 0 2 4 6 1 3 5 7.

qweight  int32    [in, out / 8]
qzeros   int32    [groups, out / 8]
scales   float16  [groups, out]
"""

import numpy as np

from jaxquant._io import streams
from jaxquant._io.safetensors.config import Config, Settings
from jaxquant._io.safetensors.modules import in_float_shape
from jaxquant._io.safetensors.overrides import settings_by_module
from jaxquant._io.safetensors.parts import (
    FLOATS,
    Parts,
    Weights,
    described,
    in_groups,
    qarray,
)
from jaxquant._types.qarray import QArray

# The nibble of its word in which each output lies.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_CHOICES = {
    **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    "pack_dtype": ("int32",),
    "data_type": ("int",),
}


def read_awq(parts: Parts, config: Config) -> Weights:
    # Every other backend is a kernel.
    if config.quantization.get("backend") == "llm-awq":
        raise config.quantization.refusal("backend", "only the layout 'gemm' can be read")
    names = parts.stems(".qweight")
    modules = settings_by_module(config.quantization, names, ("zero_point",), _CHOICES)
    for module, settings in modules.items():
        yield f"{module}.weight", in_float_shape(module, _weight(parts, module, settings), config)
    for module in parts.stems(".scales"):
        if f"{module}.qzeros" not in parts:
            raise ValueError(
                f"AWQ divides the result of {module!r} by the tensor '{module}.scales', which the "
                f"float model does not do. Without that the next weight is wrong, so such a "
                f"checkpoint cannot be read."
            )


def _weight(parts: Parts, module: str, settings: Settings) -> QArray:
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
    data = words.transposed(_rows, (2, 1), (8, 1), dtype=np.uint8)
    zero_point = zeros.transposed(_zero_points, (1, 1), (8, 1), dtype=np.uint8)
    return qarray(scheme, shape, scale.dtype, data, scale.transposed(), zero_point)


def _rows(words: np.ndarray) -> np.ndarray:
    pairs = len(words) // 2
    # Each byte then holds two inputs of one output. Nibble j of byte 2a + b was output 4b + 2j + a.
    swapped = streams.swap_fields(words.view(np.uint8), 4).reshape(pairs, 2, -1, 2, 2)
    return swapped.transpose(2, 4, 1, 3, 0).reshape(-1, pairs)


def _zero_points(words: np.ndarray) -> np.ndarray:
    nibbles = streams.unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
    return nibbles[..., _NIBBLES].reshape(len(words), -1).T
