"""GGUF's tensor types. One table says how each lays out a block, for reading and for writing.

A row of a tensor is a run of blocks, and a block is a sequence of parts. They hold these fields:

    q  the codes
    d  the scale, or the scale of s      s  the codes of two-level scales
    m  the offset, or the scale of n     n  the codes of two-level offsets
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.gguf.bits import from_planes, to_planes
from jaxquant._types.formats import Codebook
from jaxquant._types.names import DTYPES
from jaxquant._types.scheme import Scheme, as_scheme

# Each is flat, with a byte for each code. The floats d and m are their bytes.
Fields = dict[str, np.ndarray]


class Part(NamedTuple):
    """`size` bytes of planes, which give `bits` of each item of a field, from bit `shift` up."""

    fields: str
    size: int
    bits: int = 8
    width: int = 1
    shift: int = 0

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        return from_planes(data, self.bits, self.width, self.shift)

    def pack(self, fields: Fields) -> np.ndarray:
        items = fields[self.fields] >> self.shift & (1 << self.bits) - 1
        return to_planes(items, self.bits, self.width)


class MinusM:
    """The float16 that scales n is stored with the other sign."""

    fields, size = "m", 2

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        return (data.view("<u2") ^ 0x8000).view(np.uint8)

    def pack(self, fields: Fields) -> np.ndarray:
        return self.unpack(fields["m"], "m")


class FourBitPairs:
    """Each byte is | n:4 | s:4 |."""

    fields, size = "sn", 16

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        return data & 15 if field == "s" else data >> 4

    def pack(self, fields: Fields) -> np.ndarray:
        return fields["s"] | fields["n"] << 4


class SixBitPairs:
    """Eight of s and of n, in three words. Byte `i` of each word is:

    A   | top of s[i + 4]:2 | s[i]:6 |
    B   | top of n[i + 4]:2 | n[i]:6 |
    C   | rest of n[i + 4]:4 | rest of s[i + 4]:4 |
    """

    fields, size = "sn", 12

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        a, b, c = data.view("<u4").reshape(-1, 3).T
        word, rests = (a, c) if field == "s" else (b, c >> 4)
        last = rests & 0x0F0F0F0F | word >> 2 & 0x30303030
        return np.stack([word & 0x3F3F3F3F, last], axis=1).view(np.uint8).ravel()

    def pack(self, fields: Fields) -> np.ndarray:
        s, n = (fields[name].view("<u4").reshape(-1, 2).T for name in "sn")
        a, b = (first | (last & 0x30303030) << 2 for first, last in (s, n))
        c = s[1] & 0x0F0F0F0F | (n[1] & 0x0F0F0F0F) << 4
        return np.stack([a, b, c], axis=1).view(np.uint8).ravel()


class UnsignedScales:
    """Four of float8_e4m3fn, whose sign llama.cpp ignores, and whose NaN it takes for 0."""

    fields, size = "d", 4

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        return (data & 0x7F) % 0x7F


class Trits:
    """Each byte is a fraction in base 3. Runs of 32, 16 and 4 bytes give their digits as planes."""

    fields, size = "q", 52

    def unpack(self, data: np.ndarray, field: str) -> np.ndarray:
        runs = np.split(data.reshape(-1, self.size), [32, 48], axis=1)
        # The product wraps around, which drops the digits before the wanted one.
        planes = [run * 3**i for run, n in zip(runs, (5, 5, 4), strict=True) for i in range(n)]
        return (np.hstack(planes) * np.uint16(3) >> 8).astype(np.uint8).ravel()


@dataclasses.dataclass(frozen=True, eq=False)
class BlockType:
    name: str
    number: int
    preset: str | Scheme
    length: int  # The values in a block.
    parts: tuple[Any, ...]  # Each is like a `Part`.
    # What is added to a field's signed items, where they are not in two's complement.
    biases: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def scheme(self) -> Scheme:
        return as_scheme(self.preset)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


D, M = Part("d", 2), Part("m", 2)
NIBBLES, FIFTH_BITS = Part("q", 16, 4, 16), Part("q", 4, 1, 1, shift=4)

# From the fewest bits a value to the most.
BLOCK_TYPES = (
    BlockType("Q1_0", 41, "binary", 128, (D, Part("q", 16, 1, 1))),
    BlockType("TQ2_0", 35, "ternary", 256, (Part("q", 64, 2, 32), D), {"q": 1}),
    BlockType(
        "Q2_0", 42, Scheme(Codebook([-1, 0, 1, 2]), block_size=64, scale_dtype="float16"), 64,
        (D, Part("q", 16, 2, 1)),
    ),
    BlockType("Q2_K", 10, "q2_k", 256, (FourBitPairs(), Part("q", 64, 2, 32), D, MinusM())),
    BlockType(
        "Q3_K", 11, "q3_k", 256,
        (Part("q", 32, 1, 32, shift=2), Part("q", 64, 2, 32),
         Part("s", 8, 4, 8), Part("s", 4, 2, 4, shift=4), D),
        {"q": 4, "s": 32},
    ),
    BlockType("MXFP4", 39, "mxfp4", 32, (Part("d", 1), NIBBLES)),
    BlockType(
        "IQ4_XS", 23, "iq4_xs", 256,
        (D, Part("s", 2, 2, 1, shift=4), Part("s", 4, 4, 1), Part("q", 128, 4, 16)),
        {"s": 32},
    ),
    BlockType("Q4_0", 2, "q4_0", 32, (D, NIBBLES), {"q": 8}),
    BlockType("IQ4_NL", 20, "iq4_nl", 32, (D, NIBBLES)),
    BlockType("Q4_K", 12, "q4_k", 256, (D, MinusM(), SixBitPairs(), Part("q", 128, 4, 32))),
    BlockType("Q4_1", 3, "q4_1", 32, (D, M, NIBBLES)),
    BlockType("Q5_0", 6, "q5_0", 32, (D, FIFTH_BITS, NIBBLES), {"q": 16}),
    BlockType(
        "Q5_K", 13, "q5_k", 256,
        (D, MinusM(), SixBitPairs(), Part("q", 32, 1, 32, shift=4), Part("q", 128, 4, 32)),
    ),
    BlockType("Q5_1", 7, "q5_1", 32, (D, M, FIFTH_BITS, NIBBLES)),
    BlockType(
        "Q6_K", 14, "q6_k", 256,
        (Part("q", 128, 4, 64), Part("q", 64, 2, 32, shift=4), Part("s", 16), D),
        {"q": 32},
    ),
    BlockType("Q8_0", 8, "q8_0", 32, (D, Part("q", 32))),
)  # fmt: skip
GGUF_PRESETS = [kind.preset for kind in BLOCK_TYPES if isinstance(kind.preset, str)]
READ_ONLY_TYPES = (
    BlockType("TQ1_0", 34, "ternary", 256, (Trits(), D), {"q": 1}),
    BlockType("NVFP4", 40, "nvfp4", 64, (UnsignedScales(), Part("q", 32, 4, 8))),
)
# For these, llama.cpp keeps a factor for a whole matrix in a tensor of its own.
NVFP4, F8_E4M3 = 40, 43

_PLAIN_NAMES = {
    **{0: "float32", 1: "float16", 30: "bfloat16", 28: "float64"},
    **{24: "int8", 25: "int16", 26: "int32", 27: "int64"},
}
PLAIN_TYPES = {number: DTYPES[name] for number, name in _PLAIN_NAMES.items()}


class OtherType(NamedTuple):
    """One without a `BlockType`. Of these, a `QArray` holds only F8_E4M3."""

    name: str
    length: int
    size: int


OTHER_TYPES = {
    9: OtherType("Q8_1", 32, 36),
    15: OtherType("Q8_K", 256, 292),
    16: OtherType("IQ2_XXS", 256, 66),
    17: OtherType("IQ2_XS", 256, 74),
    18: OtherType("IQ3_XXS", 256, 98),
    19: OtherType("IQ1_S", 256, 50),
    21: OtherType("IQ3_S", 256, 110),
    22: OtherType("IQ2_S", 256, 82),
    29: OtherType("IQ1_M", 256, 56),
    F8_E4M3: OtherType("F8_E4M3", 1, 1),
}
