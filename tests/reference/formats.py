"""Each kind of format: which code a number gets, and which number a code stands for."""

from typing import NamedTuple

import numpy as np

from reference.rounding import round_to_integer, takes_larger


class Int(NamedTuple):
    bits: int
    signed: bool

    @property
    def low(self):
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def high(self):
        return self.low + 2**self.bits - 1

    @property
    def largest(self):
        return 2 ** (self.bits - 1) - 1

    def decode(self, codes):
        return np.asarray(codes, np.float64)

    def encode(self, v, rounding, overflow, random=None):
        n = round_to_integer(v, rounding, random)
        if overflow == "saturate":
            return np.clip(np.where(np.isnan(n), 0, n), self.low, self.high)
        n = np.fmod(np.where(np.isfinite(n), n, 0), 2.0**self.bits)
        return n - 2.0**self.bits * (n > self.high) + 2.0**self.bits * (n < self.low)


class Float(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str

    @property
    def bits(self):
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self):
        return 2 ** (self.bits - 1)

    @property
    def largest_code(self):
        reserved = {"ieee": 2**self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return self.sign_bit - 1 - reserved

    @property
    def nan_code(self):
        """+0 where there is no NaN."""
        quiet = self.sign_bit - 2**self.mantissa_bits // 2
        return {"ieee": quiet, "fn": self.sign_bit - 1, "fnuz": self.sign_bit}.get(self.specials, 0)

    @property
    def largest(self):
        return float(self.decode(self.largest_code))

    @property
    def smallest_normal(self):
        return 2.0 ** (1 - self.bias)

    def magnitude(self, codes):
        """The value of unsigned codes, as if the exponent had no end and no special meaning."""
        exponent, mantissa = np.divmod(codes, 2**self.mantissa_bits)
        significand = mantissa + (exponent > 0) * 2.0**self.mantissa_bits
        return np.ldexp(significand, np.maximum(exponent, 1) - self.bias - self.mantissa_bits)

    def decode(self, codes):
        negative, rest = np.divmod(np.asarray(codes, np.int64), self.sign_bit)
        value = np.where(rest > self.largest_code, np.nan, self.magnitude(rest))
        if self.specials == "ieee":
            value = np.where(rest == self.largest_code + 1, np.inf, value)
        if self.specials == "fnuz":
            value = np.where((negative == 1) & (rest == 0), np.nan, value)
        return np.where(negative, -value, value)

    def encode(self, v, rounding, overflow, random=None):
        negative, size = np.signbit(v), np.where(np.isfinite(v), np.abs(v), 0)
        exponent = np.frexp(np.maximum(size, self.smallest_normal))[1].astype(np.int64) - 1
        fraction, steps = np.modf(np.ldexp(size, self.mantissa_bits - exponent))
        # Dividing by a large step may underflow, but the value is still not exact.
        fraction = np.where((steps == 0) & (size > 0), np.maximum(fraction, 1e-300), fraction)
        code = ((exponent + self.bias - 1) << self.mantissa_bits) + steps.astype(np.int64)
        code += takes_larger(rounding, fraction, code & 1 == 1, negative, random)

        beyond = (code > self.largest_code) | np.isinf(v)
        stops = {"toward_zero": True, "to_odd": True, "floor": ~negative, "ceil": negative}
        escapes = beyond & (overflow == "nonfinite") & ~(stops.get(rounding, False) & ~np.isinf(v))
        code = np.where(beyond, self.largest_code + escapes, code)
        if self.specials == "fnuz":
            negative = negative & (code != 0)
        is_nan = np.isnan(v) | escapes & (self.specials != "ieee")
        return np.where(is_nan, self.nan_code, code + self.sign_bit * negative)


class Table(NamedTuple):
    values: tuple

    @property
    def bits(self):
        return (len(self.values) - 1).bit_length()

    @property
    def largest(self):
        return max(map(abs, self.values))

    def decode(self, codes):
        return np.array(self.values)[codes]

    def encode(self, v):
        """Exact while neighbouring entries are within 2^28 of each other in size, or zero."""
        middles = (np.array(self.values[:-1]) + self.values[1:]) / 2
        return np.searchsorted(middles, np.where(np.isnan(v), 0, v), side="left")


class Trellis(NamedTuple):
    """Words of 32 codes along the last axis. The two lowest bits before a code change its level."""

    table: tuple
    deviation: float  # Of the Gaussian values that it is for.

    @property
    def bits(self):
        return len(self.table).bit_length() - 1

    @property
    def largest(self):
        return 127

    @property
    def values(self):
        return tuple(sorted([*self.table, *(-entry for entry in self.table)]))

    def level(self, code, last, before_last):
        return (-1) ** last * self.table[code ^ before_last]

    def decode(self, codes):
        levels = [
            [self.level(c[i], c[i - 1] & 1, c[i - 2] & 1) for i in range(32)]
            for c in np.reshape(codes, (-1, 32)).tolist()
        ]
        return np.array(levels, np.float64).reshape(np.shape(codes))

    def encode(self, v):
        sixteenths = np.rint(16 * np.clip(np.where(np.isnan(v), 0, v), -384, 384)).astype(np.int64)
        words = [self._best_word(word) for word in sixteenths.reshape(-1, 32).tolist()]
        return np.array(words, np.int64).reshape(v.shape)

    def _best_word(self, word):
        """The least (error, lowest bits as a number, codes) of all words that bite their tails."""
        closed = []
        for start in (0, 0), (0, 1), (1, 0), (1, 1):
            best = {start: (0, 0, ())}
            for i, value in enumerate(word):
                following = {}
                for state, (error, bits, codes) in best.items():
                    for code in range(len(self.table)):
                        miss = value - 16 * self.level(code, *state)
                        path = error + miss * miss, bits + (code % 2 << i), (*codes, code)
                        after = code % 2, state[0]
                        following[after] = min(path, following.get(after, path))
                best = following
            closed.append(best[start])
        return min(closed)[2]


TRELLISES = {
    "trellis2": Trellis((-127, -42, 14, 74), 68.3),
    "trellis3": Trellis((-127, -68, -39, -15, 6, 28, 53, 91), 51.25),
    "trellis4": Trellis(
        (-127, -85, -63, -48, -36, -26, -16, -7, 2, 12, 21, 31, 42, 55, 73, 102), 41.64
    ),
}

FLOATS = {
    "float4_e2m1fn": Float(2, 1, 1, "none"),
    "float6_e2m3fn": Float(2, 3, 1, "none"),
    "float6_e3m2fn": Float(3, 2, 3, "none"),
    "float8_e3m4": Float(3, 4, 3, "ieee"),
    "float8_e4m3": Float(4, 3, 7, "ieee"),
    "float8_e4m3b11fnuz": Float(4, 3, 11, "fnuz"),
    "float8_e4m3fn": Float(4, 3, 7, "fn"),
    "float8_e4m3fnuz": Float(4, 3, 8, "fnuz"),
    "float8_e5m2": Float(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": Float(5, 2, 16, "fnuz"),
    "float16": Float(5, 10, 15, "ieee"),
    "bfloat16": Float(8, 7, 127, "ieee"),
    "float32": Float(8, 23, 127, "ieee"),
}

# QLoRA's table, in the fewest digits that give its float32 values.
NF4 = Table(tuple(np.float32([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]).tolist()))  # fmt: skip


def format_of(format):
    """From a name, or from anything with the fields of a `FloatFormat` or a `Codebook`."""
    if not isinstance(format, str):
        kind = Table if hasattr(format, "values") else Float
        return kind(*(getattr(format, field) for field in kind._fields))
    if "int" in format:
        return Int(int(format.partition("int")[2]), signed=format.startswith("int"))
    return {**FLOATS, **TRELLISES, "nvfp4": FLOATS["float4_e2m1fn"], "nf4": NF4}[format]
