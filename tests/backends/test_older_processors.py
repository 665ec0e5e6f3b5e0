"""The x86-64 library under emulated processors, which stop at any instruction that they lack."""

import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from handler_calls import CALLERS, recorded

from jaxquant._backends.cpu.library import library

pytestmark = [
    pytest.mark.usefixtures("on_the_fastest_kernel"),
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
        reason="it needs an x86-64 machine with qemu-user",
    ),
]


def plain(value):
    return value if isinstance(value, str) else (value.dtype.name, value.shape, value.tobytes())


def described(call):
    results = [plain(np.zeros(y.shape, y.dtype)) for y in call.results]
    attributes = {name: plain(value) for name, value in call.attributes.items()}
    return call.name, [*map(plain, call.operands)], results, attributes


@pytest.mark.parametrize(
    ("model", "builds"),
    [("Nehalem", ["scalar"]), ("SandyBridge", ["scalar"]), ("Haswell", ["scalar", "avx2"])],
    ids=["no AVX", "no AVX2", "no AVX-512"],
)
def test_every_handler_runs_on_the_best_build_that_fits(model, builds):
    if builds[-1] not in library().runnable:
        pytest.skip(f"{builds[-1]}: this processor lacks its instructions")
    calls = [recorded(name) for name in CALLERS]
    script = Path(__file__).with_name("replay.py")
    emulated = subprocess.run(
        ["qemu-x86_64", "-cpu", model, sys.executable, "-S", script, library().handle._name],
        input=pickle.dumps([*map(described, calls)]),
        stdout=subprocess.PIPE,
        check=True,
        timeout=600,
    )
    found, results = pickle.loads(emulated.stdout)
    assert found == builds
    for call, actual in zip(calls, results, strict=True):
        native = call._replace(attributes=call.attributes | {"build": builds[-1]}).run()
        assert actual == [y.tobytes() for y in native], call.name
