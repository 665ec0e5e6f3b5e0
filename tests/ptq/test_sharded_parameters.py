"""`quantize_model` with data on sharded parameters. As a script, this is one of two processes."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import THOROUGH, thorough_only
from jax import P, lax
from jax.sharding import AxisType

import jaxquant as jq
from jaxquant._ptq import layerwise, spill

SHAPES = {"up": (2, 64, 128), "down": (2, 128, 64), "head": (64, 32)}
SPECS = {"up": P(None, None, "tensor"), "down": P(None, "tensor"), "head": P("data")}
RANDOM = np.random.default_rng(0)
PARAMS = {name: RANDOM.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
# Its columns are correlated, or GPTQ would have nothing to gain.
DATA = list(RANDOM.standard_normal((2, 8, 16, 8), np.float32) @ PARAMS["down"][0, :8] * 4)
OPTIONS = {
    "gptq": {"weights": "int4", "method": "gptq"},
    "static": {"weights": "int4", "activations": jq.Scheme("uint8")},
    "mse": {"weights": "nvfp4", "method": "mse"},
    "trellis": {"weights": "trellis4", "method": "mse"},
    "bits": {"weights": ["q4_0", "q8_0"], "bits": 7},
    "rotated": {"weights": "int8", "activations": "int8", "spread_outliers": True},
}


def model(params, x, rows=None):
    def layer(x, weights):
        hidden = jnp.tanh(x @ weights[0])
        return x + jnp.matmul(hidden, weights[1], out_sharding=rows), None

    x = lax.scan(layer, x, (params["up"], params["down"]))[0]
    return jnp.matmul(x, params["head"], out_sharding=rows)


def manual(params, x):
    def whole(w, spec):
        return lax.all_gather(w, spec[-1], axis=len(spec) - 1, tiled=True)

    def on_shard(params, x):
        return model(jax.tree.map(whole, params, SPECS), x)

    rows = P(("data", "tensor"))
    return jax.shard_map(on_shard, in_specs=(SPECS, rows), out_specs=rows)(params, x)


WAYS = {
    "automatic": (model, AxisType.Auto),
    "explicit": (partial(model, rows=P("data")), AxisType.Explicit),
    "manual": (manual, AxisType.Auto),
}


@cache
def on_one_device(options):
    return jq.quantize_model(model, PARAMS, DATA[0], data=DATA, **OPTIONS[options])


def on_a_mesh(way, options):
    fn, axis_type = WAYS[way]
    shape = jax.device_count() // 2, 2
    with jax.set_mesh(mesh := jax.make_mesh(shape, ("data", "tensor"), (axis_type,) * 2)):

        def placed(x, spec):
            sharding = jax.NamedSharding(mesh, spec)
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        params, data = jax.tree.map(placed, PARAMS, SPECS), [placed(x, P("data")) for x in DATA]
        small = jq.quantize_model(fn, params, data[0], data=data, **OPTIONS[options])
        for name, q in small.items():
            # A rotation needs whole inputs.
            spec = P() if q._input.rotated and name != "up" else SPECS[name]
            wanted = jq.partition_specs(q, jax.NamedSharding(mesh, spec))
            assert jax.tree.leaves(wanted) == [leaf.sharding for leaf in jax.tree.leaves(q)], name
        return jax.device_get(jax.device_put(small, P()))


def assert_alike(actual, expected):
    """Sums in another order turn a few roundings, and GPTQ passes those on."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    run = jax.jit(jq.quantized(model))
    y, wanted = run(actual, DATA[0]), run(expected, DATA[0])
    error = np.linalg.norm(wanted - model(PARAMS, DATA[0]))
    assert np.linalg.norm(y - wanted) < error / 2


# A `shard_map` that splits the inputs of a weight keeps it from being rotated.
UNROTATED = ("manual", "rotated"), ("manual", "trellis")
CASES = [case for case in product(WAYS, OPTIONS) if case not in UNROTATED]


@pytest.mark.parametrize(("way", "options"), CASES if THOROUGH else [("automatic", "mse")])
def test_the_result_is_that_of_one_device_and_sharded(way, options):
    assert_alike(on_a_mesh(way, options), on_one_device(options))


def test_a_trellis_can_be_traced_under_explicit_sharding():
    fn, axis_type = WAYS["explicit"]
    devices = jax.devices()[:4]
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), (axis_type,) * 2, devices=devices)):
        params, x = jax.device_put((PARAMS, DATA[0]), (SPECS, P("data")))
        small = jax.jit(lambda p: jq.quantize_model(fn, p, x, weights="trellis4"))(params)
        y = np.asarray(jax.jit(jq.quantized(fn, strict=True))(small, x))
    exact = model(PARAMS, DATA[0])
    assert np.linalg.norm(y - exact) < 0.15 * np.linalg.norm(exact)


def test_no_more_than_a_matrix_is_whole_at_a_time(monkeypatch):
    whole, finish = [], layerwise.Layers.finish
    before = jax.live_arrays()

    def counting(layers, matrix, q):
        finish(layers, matrix, q)
        new = [x for x in jax.live_arrays() if all(x is not old for old in before)]
        whole.append([x.shape for x in new if x.is_fully_replicated and x.size >= 1024])

    monkeypatch.setattr(layerwise.Layers, "finish", counting)
    on_a_mesh("automatic", "mse")
    # The codes that were just made, and the rows that they were fitted to.
    assert len(whole) == 5
    assert max(map(len, whole)) <= 2, whole


def test_results_of_host_arrays_are_tied_to_no_device():
    assert not any(leaf.committed for leaf in jax.tree.leaves(on_one_device("mse")))


def run_one_process(address, rank, file, way, options):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    spill._MOST_IN_MEMORY = 0
    Path(file).write_bytes(pickle.dumps(on_a_mesh(way, options)))
    jax.distributed.shutdown()


@thorough_only
@pytest.mark.parametrize(
    ("way", "options"),
    [("manual", "mse"), ("explicit", "static"), ("automatic", "bits"), ("explicit", "trellis")],
)
def test_two_processes_give_the_result_of_one(way, options, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    files = [tmp_path / f"{rank}.pickle" for rank in range(2)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        processes = []
        for rank, file in enumerate(files):
            command = [sys.executable, __file__, address, str(rank), file, way, options]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        expected = on_one_device(options)
        assert [process.wait(timeout=240) for process in processes] == [0, 0]

    first, second = (pickle.loads(file.read_bytes()) for file in files)
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert_alike(first, expected)


if __name__ == "__main__":
    run_one_process(*sys.argv[1:])
