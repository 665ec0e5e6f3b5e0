"""The schemes that have names, as data. Each row holds arguments of `Scheme`."""

from typing import Any

from jaxquant._types.formats import Codebook

# The table of Dettmers et al., "QLoRA" (2023), appendix E.
NF4 = Codebook([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
])  # fmt: skip
# The levels of GGUF's IQ4_NL and IQ4_XS.
_IQ4 = Codebook([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])

Preset = dict[str, Any]


def _blocks(format: Any, block_size: int, scale_dtype: str = "float16", **others: Any) -> Preset:
    return {"format": format, "block_size": block_size, "scale_dtype": scale_dtype, **others}


def _k_quant(format: Any, block_size: int, scale_format: str, **others: Any) -> Preset:
    """The scales of each 256 values are codes themselves, under one float16."""
    scales = _blocks(scale_format, 256 // block_size, scale_rule="signed")
    return _blocks(format, block_size, "float32", scale_scheme=scales, **others)


PRESETS: dict[str, Preset] = {
    "mxfp8": _blocks("float8_e4m3fn", 32, "float8_e8m0fnu"),
    "mxfp8_e5m2": _blocks("float8_e5m2", 32, "float8_e8m0fnu"),
    "mxfp6_e2m3": _blocks("float6_e2m3fn", 32, "float8_e8m0fnu"),
    "mxfp6_e3m2": _blocks("float6_e3m2fn", 32, "float8_e8m0fnu"),
    "mxfp4": _blocks("float4_e2m1fn", 32, "float8_e8m0fnu"),
    # These two keep their names, since no other arguments say "tensor scale" or name the table.
    "nvfp4": _blocks("nvfp4", 16, "float8_e4m3fn"),
    "nf4": _blocks("nf4", 64, "float32"),
    "q4_0": _blocks("int4", 32, scale_rule="signed"),
    "q4_1": _blocks("uint4", 32, offset=True),
    "q5_0": _blocks("int5", 32, scale_rule="signed", dense=True),
    "q5_1": _blocks("uint5", 32, offset=True, dense=True),
    "q8_0": _blocks("int8", 32),
    "q2_k": _k_quant("uint2", 16, "uint4", offset=True),
    "q3_k": _k_quant("int3", 16, "int6", scale_rule="signed", dense=True),
    "q4_k": _k_quant("uint4", 32, "uint6", offset=True),
    "q5_k": _k_quant("uint5", 32, "uint6", offset=True, dense=True),
    "q6_k": _k_quant("int6", 16, "int8", scale_rule="signed"),
    "iq4_nl": _blocks(_IQ4, 32, scale_rule="signed"),
    "iq4_xs": _k_quant(_IQ4, 32, "int6", scale_rule="signed"),
    "binary": _blocks(Codebook([-1, 1]), 128, scale_rule="absmean", dense=True),
    "ternary": _blocks("int2", 256, narrow_range=True),
}
