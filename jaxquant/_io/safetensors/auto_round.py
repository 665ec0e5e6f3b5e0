"""AutoRound, whose tensors are those of GPTQ or of AWQ, as its `packing_format` says."""

from jaxquant._io.safetensors.awq import read_awq
from jaxquant._io.safetensors.config import Config
from jaxquant._io.safetensors.gptq import read_gptq
from jaxquant._io.safetensors.parts import Parts, Weights

# Each one's reader, and its name for the layout.
_PACKINGS = {
    "auto_round:auto_gptq": (read_gptq, "gptq"),
    "auto_round:gptq": (read_gptq, "gptq"),
    "auto_round": (read_gptq, "gptq_v2"),
    "auto_round:gptqmodel": (read_gptq, "gptq_v2"),
    "auto_round:auto_awq": (read_awq, "gemm"),
    "auto_round:awq": (read_awq, "gemm"),
}


def read_auto_round(parts: Parts, config: Config) -> Weights:
    settings = config.quantization
    read, layout = _PACKINGS[settings.choice("packing_format", _PACKINGS)]
    settings.choice("checkpoint_format", (layout,), layout)
    values = settings.values | {"packing_format": None, "checkpoint_format": layout}
    return read(parts, config._replace(quantization=settings._replace(values=values)))
