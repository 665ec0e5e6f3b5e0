"""The ways of docs/deploying.md, each loaded in a new process."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from models import assert_close, floats

import jaxquant as jq
from jaxquant._backends.choice import use_kernels
from jaxquant._backends.cpu.library import library
from jaxquant._backends.cuda.backend import CudaBackend
from jaxquant._backends.cuda.library import TARGET, why_no_cuda, why_no_handler

ANY_CALL = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
X = floats(3, 64)
ANY_BATCH = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 64"), X.dtype)
WITH_JAXQUANT = f"""
import jaxquant as jq
{"" if library().sure_to_be_accepted else "jq.cast(0, 'int8')"}
small = jq.load("small.safetensors")
"""
DESERIALIZED = 'program = jax.export.deserialize(bytearray(Path("program").read_bytes()))'


def model(params, x):
    return jnp.tanh(x @ params["up"].T) @ params["down"].T


@pytest.fixture
def small():
    return {"up": jq.quantize(floats(64, 64), "q4_0"), "down": jq.quantize(floats(8, 64), "nvfp4")}


@pytest.fixture
def expected(small):
    return model(jq.dequantize_tree(small), X)


@pytest.fixture
def shipped(small, tmp_path):
    """Runs `loader` in a new process, beside the file `program` and the weights, and gives `y`."""

    def run(program, loader):
        jq.save(tmp_path / "small.safetensors", small)
        (tmp_path / "program").write_bytes(program)
        script = f"""
import os, pickle, sys, jax, numpy as np
from pathlib import Path
jax.config.update("jax_num_cpu_devices", 2)
os.chdir(sys.argv[1])
x, data = pickle.load(sys.stdin.buffer)
{loader}
np.save("y.npy", y)
"""
        data = pickle.dumps((X, jax.device_get(jax.tree.leaves(small))))
        command = [sys.executable, "-c", script, tmp_path]
        done = subprocess.run(command, input=data, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return np.load(tmp_path / "y.npy")

    return run


def export(*arguments, **options):
    run = jax.jit(jq.quantized(model))
    return jax.export.export(run, disabled_checks=ANY_CALL, **options)(*arguments)


def serialized(exported):
    pytest.importorskip("flatbuffers")
    return exported.serialize()


def test_a_program_on_leaves_loads_without_jaxquant(small, expected, shipped):
    leaves, structure = jax.tree.flatten(small)
    run = jax.jit(lambda leaves, x: jq.quantized(model)(structure.unflatten(leaves), x))
    exported = jax.export.export(run, platforms=("cpu", "cuda", "tpu"))(leaves, X)
    loader = f"""
sys.modules["jaxquant"] = sys.modules["jaxquant_kernels"] = None
{DESERIALIZED}
y = program.call(data, x)
"""
    assert_close(shipped(serialized(exported), loader), expected, 1e-3)


def test_a_sharded_program_keeps_the_kernels(small, expected, shipped, on_the_fastest_kernel):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "model")
    specs = jq.partition_specs(small, jax.NamedSharding(mesh, jax.P(None, "model")))
    with jq.use_backend("auto", strict="fused", export_kernels=True):
        exported = export(jax.device_put(small, specs), X)
    loader = f"""{WITH_JAXQUANT}
{DESERIALIZED}
columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "model"), jax.P(None, "model"))
small = jax.device_put(small, jq.partition_specs(small, columns))
compiled = jax.jit(program.call).lower(small, x).compile()
assert "jaxquant_matmul" in compiled.as_text() and "all-gather" not in compiled.as_text()
y = compiled(small, x)
"""
    assert_close(shipped(serialized(exported), loader), expected)


def test_a_program_for_any_batch_keeps_the_kernels(small, expected, shipped, on_the_fastest_kernel):
    with jq.use_backend("auto", export_kernels=True):
        exported = export(small, ANY_BATCH)
    assert "jaxquant_matmul" in exported.mlir_module()
    loader = f"{WITH_JAXQUANT}\n{DESERIALIZED}\ny = program.call(small, x)"
    assert_close(shipped(serialized(exported), loader), expected)


def test_an_executable_and_saved_weights_compile_nothing(
    small, expected, shipped, on_the_fastest_kernel
):
    compiled = jax.jit(jq.quantized(model)).lower(small, X).compile()
    loader = f"""
from jax.experimental.serialize_executable import deserialize_and_load
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
{WITH_JAXQUANT}
stored = pickle.loads(Path("program").read_bytes())
y = deserialize_and_load(*stored, execution_devices=jax.devices()[:1])(small, x)
compilations = lambda: sum("backend_compile" in name for name in events)
assert compilations() == {int(not library().sure_to_be_accepted)}, events
y + 1
assert compilations(), "The listener hears nothing."
"""
    assert_close(shipped(pickle.dumps(serialize(compiled)), loader), expected)


def test_a_gpu_loads_a_program_with_its_kernels(small, expected, shipped):
    if failure := why_no_cuda():
        pytest.skip(f"cuda: {failure}")
    with jq.use_backend("cuda", strict=True, export_kernels=True):
        exported = export(small, X)
    loader = f"""
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
{WITH_JAXQUANT}
with jq.use_backend("cuda"):
    {DESERIALIZED}
    y = program.call(small, x)
"""
    assert_close(shipped(serialized(exported), loader), expected, 1e-2)


def test_an_export_for_a_gpu_keeps_its_kernels_if_asked(small):
    if failure := why_no_handler():
        pytest.skip(f"cuda: {failure}")
    for is_asked, x, is_kept in (False, X, False), (True, X, True), (True, ANY_BATCH, False):
        with use_kernels("cuda", CudaBackend(), export_kernels=is_asked):
            assert (TARGET in export(small, x, platforms=["cuda"]).mlir_module()) == is_kept


def test_auto_leaves_the_build_to_the_processor_that_loads_it(small, expected):
    with jq.use_backend("auto", export_kernels=True):
        exported = export(small, X)
    assert 'build = "auto"' in exported.mlir_module()
    assert_close(exported.call(small, X), expected)


def test_a_named_instruction_set_needs_none_of_its_extensions(small, expected, kernel):
    with jq.use_backend(kernel, export_kernels=True):
        exported = export(small, X)
    assert f'build = "{kernel}"' in exported.mlir_module()
    assert_close(exported.call(small, X), expected)


def test_an_export_is_portable_unless_it_asks(small, on_the_fastest_kernel):
    run = jax.export.export(jax.jit(jq.quantized(model)), disabled_checks=ANY_CALL)
    for is_asked in False, True, False:
        with jq.use_backend(on_the_fastest_kernel, export_kernels=is_asked):
            assert ("@jaxquant" in run(small, X).mlir_module()) == is_asked


def test_each_platform_of_an_export_has_its_own_code(small, expected, on_the_fastest_kernel):
    with jq.use_backend("auto", export_kernels=True):
        exported = export(small, X, platforms=("tpu", "cpu"))
    assert "stablehlo.dot_general" in exported.mlir_module()
    on_a_cpu = jax.jit(exported.call).lower(small, X).compile()
    assert "jaxquant_matmul" in on_a_cpu.as_text() and " dot(" not in on_a_cpu.as_text()
    assert_close(on_a_cpu(small, X), expected)

    refused = pytest.raises(NotImplementedError, match="no kernels for tpu")
    with jq.use_backend("auto", strict=True, export_kernels=True), refused:
        export(small, X, platforms=("cpu", "tpu"))


def test_conversions_of_any_batch_keep_their_bits(on_the_fastest_kernel):
    def convert(x):
        q = jq.quantize(x, "q4_0")
        return q, jq.dequantize(q), jq.cast(x, "int8")

    with jq.use_backend("auto", export_kernels=True):
        exported = jax.export.export(jax.jit(convert), disabled_checks=ANY_CALL)(ANY_BATCH)
    assert "@jaxquant_cast" in exported.mlir_module()
    assert_close(exported.call(X), convert(X), 0)


def test_export_kernels_is_a_flag():
    with pytest.raises(TypeError, match="`export_kernels`"):
        jq.use_backend("auto", export_kernels="no")
