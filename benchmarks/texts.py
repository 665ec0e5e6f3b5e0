"""Prose and code that come with Python and NumPy: to calibrate on and, from others, to test on."""

import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_CALIBRATION_CODE = "argparse", "json.decoder", "logging", "statistics", "asyncio.base_events"
_TEST_PROSE = "heapq", "pdb", "_pydecimal", "doctest", "unittest", "timeit", "tabnanny", "pickle"
_TEST_CODE = "numpy.ma.extras", "numpy.lib._format_impl", "numpy.f2py.crackfortran"
LENGTH = 512

Encode = Callable[[str], list[int]]


def calibration_tokens(encode: Encode, count: int) -> np.ndarray:
    """(count, LENGTH) tokens. Rows of the language reference and of code take turns."""
    return _in_turns(encode, "\n".join(topics.values()), _source(_CALIBRATION_CODE), count)


def test_tokens(encode: Encode, count: int) -> np.ndarray:
    modules = map(importlib.import_module, _TEST_PROSE)
    prose = "\n".join(getattr(module, "__about__", module.__doc__) for module in modules)
    return _in_turns(encode, prose, _source(_TEST_CODE), count)


def first_rows(encode: Encode, file: Path, count: int) -> np.ndarray:
    """(count, LENGTH) tokens from the start of a text."""
    tokens = encode(file.read_text(encoding="utf-8"))
    return np.int32(tokens[: count * LENGTH]).reshape(count, LENGTH)


def _source(modules: tuple[str, ...]) -> str:
    return "\n".join(inspect.getsource(importlib.import_module(name)) for name in modules)


def _in_turns(encode: Encode, prose: str, code: str, count: int) -> np.ndarray:
    def rows(text: str) -> np.ndarray:
        tokens = np.int32(encode(text))
        starts = np.linspace(0, len(tokens) - LENGTH, -(-count // 2), dtype=int)
        return tokens[starts[:, None] + np.arange(LENGTH)]

    return np.stack([rows(prose), rows(code)], 1).reshape(-1, LENGTH)[:count]
