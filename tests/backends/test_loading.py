"""What a new process makes of the kernel library."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import jaxquant as jq
from jaxquant._backends.cpu.library import library

# A handler that claims a version of XLA's interface that no jaxlib supports. XLA does the refusing.
REFUSED = """
import ctypes, jax, jaxlib.version
jaxlib.version.__version__ = "99.0.0"
Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
says_version_0_0, capsule = Handler(lambda frame: None), jax.ffi.pycapsule
jax.ffi.pycapsule = lambda handler: capsule(says_version_0_0)
"""
NOT_BUILT = "import sys; sys.modules['jaxquant_kernels'] = None"


def run(program, data=None):
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines(), done.stderr.decode()


def test_a_serialized_executable_needs_only_the_import(on_the_fastest_kernel):
    compiled = jax.jit(lambda x: jq.quantize(x, "int8", 1.0).data).lower(np.float32([0])).compile()
    assert "jaxquant_quantize" in compiled.as_text()
    first = "" if library().sure_to_be_accepted else "jaxquant.cast(0, 'int8')"
    program = f"""
import pickle, sys, jax, jaxquant
jax.config.update("jax_num_cpu_devices", 3)  # An error, had the import started the backends.
{first}
from jax.experimental.serialize_executable import deserialize_and_load
loaded = deserialize_and_load(*pickle.load(sys.stdin.buffer), execution_devices=jax.devices()[:1])
print(loaded(jax.numpy.float32([2.5])), jax.device_count())
"""
    assert run(program, pickle.dumps(serialize(compiled)))[0] == ["[2] 3"]


@pytest.mark.parametrize(
    ("fault", "cure"),
    [(REFUSED, "jaxlib refuses the kernels"), (NOT_BUILT, "--no-cache-dir")],
    ids=["refused", "not built"],
)
def test_without_kernels_jax_runs_and_one_warning_gives_the_cure(
    fault, cure, on_the_fastest_kernel
):
    program = f"""{fault}
import jax, jaxquant
print(jax.numpy.ones(1))
with jaxquant.use_backend("auto"):
    print(jaxquant.cast(2.5, "int8"), jaxquant.quantize(2.5, "int8", 1.0).codes)
"""
    output, warnings = run(program)
    assert output == ["[1.]", "2 2"]
    assert warnings.count("RuntimeWarning") == warnings.count(cure) == 1
