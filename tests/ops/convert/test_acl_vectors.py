"""What Arm Compute Library returned for the inputs in tests/data."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from value_checks import Case, check

import jaxquant as jq

pytestmark = pytest.mark.conformance


def dequantize(case, x):
    scheme = jq.Scheme(case["dtype"], axis=case["axis"])
    return jq.dequantize(jq.QArray.from_codes(x, scheme, case["scale"], case["zero_point"]))


def quantize(case, x):
    scheme = jq.Scheme(case["dtype"], convention=case["convention"])
    return jq.quantize(x, scheme, case["scale"], case["zero_point"]).codes


def cast(case, x):
    return jq.cast(x, case["dtype"], overflow=case["overflow"])


def requantize(case, x):
    return jq.requantize(x, case["dtype"], case["multiplier"], case["shift"], case["zero_point"])


def recorded():
    with np.load(Path(__file__).parents[2] / "data" / "acl-24.11.npz") as file:
        cases = json.loads(str(file["cases"]))
        for name in set(file) - {"cases"}:
            index, field = name.split("/")
            cases[int(index)][field] = file[name]
    return cases


@pytest.mark.parametrize("operation", [dequantize, quantize, cast, requantize])
def test_recorded_outputs(operation, backend):
    check(
        *(
            Case(f"case {index}", partial(operation, case), (case["input"],), case["output"])
            for index, case in enumerate(recorded())
            if case["op"] == operation.__name__
        )
    )
