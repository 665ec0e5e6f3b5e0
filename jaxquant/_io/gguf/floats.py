"""The tensors that llama.cpp wants as floats. Their names are the same in every architecture."""

import math
import re

from jaxquant._types.groups import Shape

# It adds, multiplies or convolves these value by value, which it can do only in float32.
_ELEMENTWISE = re.compile(
    r"_norm\.weight$|\.bias$|ssm_[ad]$|ssm_conv1d|shortconv\.conv\.|\.position_embd"
    r"|_mix_(lerp|first|decay\.|[avw]0)"
)
# Routers, low-rank factors, positions and the kernels of vision towers, as in llama-quantize.
_SPARED = re.compile(
    r"ffn_gate_inp|altup|laurel|per_layer_model_proj|indexer\.[kq]_proj|time_mix_(decay_)?[agvw]\d"
    r"|pos(ition)?_embd|token_types|attn_rel_b|\.rel_pos|\.patch_(embd|merger)|sam\.(neck|net_)"
    r"|rvq\.codebook|\.code_embd"
)


def needs_float32(name: str, shape: Shape) -> bool:
    """Whether llama.cpp cannot compute with the tensor in any other type."""
    return len(shape) == 1 or bool(_ELEMENTWISE.search(name))


def stays_float(name: str, shape: Shape) -> bool:
    """Whether a tensor of a GGUF file must be left alone when the file is quantized."""
    is_matrix = name.endswith(".weight") and math.prod(shape[:-1]) > 1
    return not is_matrix or needs_float32(name, shape) or bool(_SPARED.search(name))
