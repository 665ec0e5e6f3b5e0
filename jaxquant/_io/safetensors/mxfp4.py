"""The experts of gpt-oss, whose bytes are those of `mxfp4`.

down_proj_blocks  uint8  [experts, out, in / 32, 16]    Two e2m1 codes in each byte.
down_proj_scales  uint8  [experts, out, in / 32]        e8m0
"""

from jaxquant._io.safetensors.config import Config
from jaxquant._io.safetensors.parts import Parts, Weights, qarray
from jaxquant._types.names import DTYPES
from jaxquant._types.scheme import E8M0, Scheme


def read_mxfp4(parts: Parts, config: Config) -> Weights:
    config.quantization.check_known(())
    dtype = DTYPES["bfloat16"] if config.dtype is None else config.dtype
    # transformers joins the names with "_", and OpenAI's own files with ".".
    for joint in "_.":
        for name in dict.fromkeys(parts.stems(f"{joint}blocks") + parts.stems(f"{joint}scales")):
            scale = parts.take(f"{name}{joint}scales", ("uint8",))
            why = f"MXFP4 with scales of shape {scale.shape}"
            blocks = parts.take(f"{name}{joint}blocks", ("uint8",), (*scale.shape, 16), why)
            *rows, count = scale.shape
            data = blocks.viewed(blocks.dtype, (*rows, 16 * count))
            q = qarray(Scheme("mxfp4"), (*rows, 32 * count), dtype, data, scale.viewed(E8M0))
            # In transformers the float model's experts are [experts, in, out].
            yield name, q.mT if joint == "_" else q
