"""Two processes share one array. Run as a script, this file is one of them."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import numpy as np

import jaxquant as jq

W = np.random.default_rng(0).standard_normal((64, 8), np.float32)
X = np.random.default_rng(1).standard_normal((3, 64), np.float32)


def work(w):
    # nvfp4's tensor scale needs every shard's largest value, and the product every shard's sum.
    scheme = jq.Scheme("nvfp4", axis=0)
    q = jq.quantize(w, scheme, rounding="stochastic", key=jax.random.key(0))
    return q.codes, X @ q


def run_one_process(address, rank, file):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    by_rows, whole = jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P())
    w = jax.make_array_from_callback(W.shape, by_rows, W.__getitem__)
    codes, y = jax.jit(work, out_shardings=(by_rows, whole))(w)
    np.savez(file, codes=codes.addressable_data(0), y=y.addressable_data(0))
    jax.distributed.shutdown()


def test_two_processes_give_the_codes_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    files = [tmp_path / f"{rank}.npz" for rank in range(2)]
    with ExitStack() as stack:
        processes = []
        for rank, file in enumerate(files):
            command = [sys.executable, __file__, address, str(rank), file]
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        codes, y = jax.jit(work)(W)
        assert [process.wait(timeout=240) for process in processes] == [0, 0]

    for file, own_codes in zip(files, np.split(np.asarray(codes), 2), strict=True):
        with np.load(file) as result:
            np.testing.assert_array_equal(result["codes"], own_codes, strict=True)
            np.testing.assert_allclose(result["y"], y, atol=1e-4)


if __name__ == "__main__":
    run_one_process(sys.argv[1], int(sys.argv[2]), sys.argv[3])
