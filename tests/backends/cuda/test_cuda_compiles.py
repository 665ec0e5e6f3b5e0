"""NVRTC compiles the kernels for each generation of GPU, with their sums in registers."""

import re

import jax
import jax.numpy as jnp
import pytest
from h100 import compiled, devices

import jaxquant as jq
from jaxquant._backends.choice import use_kernels
from jaxquant._backends.cuda.backend import CudaBackend
from jaxquant._backends.cuda.library import launcher, why_no_launcher

pytestmark = [
    pytest.mark.skipif(bool(why_no_launcher()), reason=f"cuda: {why_no_launcher()}"),
    pytest.mark.sampled,
]
every_architecture = pytest.mark.parametrize("architecture", [80, 90, 100])
WEIGHTS = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)
SCHEMES = [
    *("q4_0", "q5_1", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_xs", "mxfp4", "nvfp4", "nf4"),
    jq.Scheme("uint4", block_size=128, scale_dtype="float16"),
    jq.Scheme("int8", axis=0),
    jq.Scheme("float8_e4m3fn", block_size=128),
]


def check_kernels(architecture, function, *arguments):
    kernels = []

    def note(launch):
        kernels.append(launch.kernel)
        return [jnp.zeros(*result) for result in launch.results.values()]

    with use_kernels("cuda", CudaBackend(note)):
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert kernels
    for kernel in kernels:
        report = launcher().jaxquant_cuda_report(kernel.encode(), architecture).decode()
        spills = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert spills, report
        assert spills.groups() == ("0", "0"), f"{kernel}\n{report}"


@every_architecture
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_products(scheme, rows, architecture):
    q = jax.eval_shape(lambda w: jq.quantize(w, scheme), WEIGHTS)
    x = jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16)
    check_kernels(architecture, lambda x, q: x @ q.T, x, q)


@every_architecture
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_conversions(scheme, architecture):
    check_kernels(architecture, lambda w: jq.dequantize(jq.quantize(w, scheme)), WEIGHTS)


@pytest.mark.parametrize(("dtype", "launches"), [("bfloat16", 1), ("float32", 2)])
def test_xla_takes_the_handler_and_adds_only_the_split_of_wide_inputs(dtype, launches):
    q = jax.eval_shape(lambda w: jq.quantize(w, "q4_k"), WEIGHTS)
    with use_kernels("cuda", CudaBackend(), strict=True):
        program = compiled(lambda x, q: x @ q.T, jax.ShapeDtypeStruct((1, 4096), dtype), q)
    assert (program.launches, program.operand_types) == (launches, set())
    assert program.temporary_bytes < 1 << 16


@pytest.mark.parametrize(("spec", "result"), [(jax.P("i"), "1,4096"), (jax.P(None, "i"), "1,8192")])
def test_automatic_sharding_reaches_the_kernels(spec, result):
    def function(x, w):
        return x @ jq.quantize(w, "q8_0").T

    mesh = jax.sharding.Mesh(devices(2), "i")
    x = jax.ShapeDtypeStruct((1, 4096), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
    w = WEIGHTS.update(sharding=jax.NamedSharding(mesh, spec))
    with use_kernels("cuda", CudaBackend(), strict=True):
        text = jax.jit(function).lower(x, w).compile().as_text()
    assert re.search(rf"f32\[{result}\]\S* custom-call\(.*matmul<", text)
    assert "calibrate<" in text and "all-gather" not in text
    assert ("all-reduce" in text) == (spec[0] is None)
