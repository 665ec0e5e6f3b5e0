"""tools/exhaustive.py accepts what is right, and finds a single wrong bit."""

import importlib.util
import math
from pathlib import Path

import numpy as np
import pytest
import reference

PATH = Path(__file__).parents[1] / "tools" / "exhaustive.py"
spec = importlib.util.spec_from_file_location("exhaustive", PATH)
exhaustive = importlib.util.module_from_spec(spec)
spec.loader.exec_module(exhaustive)


@pytest.mark.parametrize(
    "case",
    [
        exhaustive.Cast("float8_e4m3fnuz", "nearest_even", "nonfinite"),
        exhaustive.Cast("int2", "to_odd", "wrap"),
        exhaustive.Cast("uint32", "ceil", "wrap"),
        exhaustive.Cast("int32", "nearest_away", "saturate"),
        exhaustive.Cast("float32", "floor", "saturate"),
        exhaustive.Quantize("int8", "fbgemm", 0.3, 3),
    ],
    ids=str,
)
def test_the_quick_check_is_the_reference(case):
    rng, size = np.random.default_rng(0), 4096
    exponents = [0, 116, 126, 127, 133, 138, 139, 149, 150, 151, 152, 158, 159, 181, 182, 254, 255]
    for binade in *exponents, *(256 + exponent for exponent in exponents):
        for offset in 0, 2**22 - size // 2, 2**23 - size:
            chunk = exhaustive.Chunk(binade * 2**23 + offset, size)
            is_right, y = chunk.checker(case), case.expected(chunk.values)
            assert is_right(y.view(reference.dtype_of(case[0])))
            y[rng.integers(size)] ^= 1
            assert not is_right(y.view(reference.dtype_of(case[0])))


class WrongOnce(exhaustive.Cast):
    def actual(self, x):
        return super().actual(x) + (x == 2.0).astype(self.target)


def test_a_function_that_is_wrong_for_one_input_is_reported(capsys):
    mode = "int8", "floor", "saturate"
    part = exhaustive.Part("", [WrongOnce(*mode)], ["jax"], chunk_size=64)
    checked, faults = exhaustive.run_part(part, 1e-9, math.inf, map)
    assert (checked, len(faults)) == (512 * 64, 1)
    assert "from 2.0 (0x40000000): got 3 (0x3), expected 2" in capsys.readouterr().out


def test_the_rounds_cover_every_pattern_once():
    firsts = np.sort(list(exhaustive.rounds(2**20, 1)), axis=None)
    assert np.array_equal(firsts, np.arange(0, 2**32, 2**20))
