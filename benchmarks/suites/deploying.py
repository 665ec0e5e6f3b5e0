"""A token and a cold start of a model that is shipped each way. It runs only when it is named."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import serialize

import jaxquant as jq
from benchmarks.cases import Case, Contest, Scope
from benchmarks.suites.model import SMOLLM2_135M, TINY, Sizes, model_for

TOKENS, STARTS = 32, 3
ANY_CALL = [jax.export.DisabledSafetyCheck.custom_call("ALL")]

# Each loader is a new process, in the folder of its files. It defines `decode` and `weights`.
SAVED = 'import jaxquant as jq; weights = jq.load("weights")'
EXPORTED = """
program = jax.export.deserialize(bytearray(Path("program").read_bytes()))
decode = jax.jit(program.call, donate_argnums=1)
"""
LOADERS = {
    "from source": f"""{SAVED}
run = pickle.loads(Path("program").read_bytes()).step
decode = jax.jit(jq.quantized(run, activations="int8"), donate_argnums=1)
""",
    "executable": f"""{SAVED}
from jax.experimental.serialize_executable import deserialize_and_load
stored = pickle.loads(Path("program").read_bytes())
decode = deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
""",
    "exported with kernels": SAVED + EXPORTED,
    "exported without": f"""{EXPORTED}
weights = jax.device_put(pickle.loads(Path("weights").read_bytes()))
""",
}
SCRIPT = """
import json, os, pickle, sys, time
from pathlib import Path
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_compilation_cache", False)
sys.path.append(os.getcwd())
os.chdir(sys.argv[1])
{loader}
cache, times = jax.device_put(pickle.loads(Path("cache").read_bytes())), []
for position in np.arange({tokens}, dtype=np.int32):
    logits, cache = decode(weights, cache, position.reshape(1, 1), position)
    logits.block_until_ready()
    times.append(time.time())
print(json.dumps(times))
"""


def write(way: str, sizes: Sizes, folder: Path, backend: str) -> None:
    model = model_for(sizes, "q4_0")
    weights, cache = model.params, model.decoder.empty_cache(TOKENS)
    run = jq.quantized(model.decoder.step, activations="int8", strict=True)
    state = cache, np.int32([[0]]), np.int32(0)
    (folder / "cache").write_bytes(pickle.dumps(jax.device_get(cache)))
    jq.save(folder / "weights", weights)
    program: Any
    with jq.use_backend(backend, export_kernels=way == "exported with kernels"):
        if way == "from source":
            program = pickle.dumps(model.decoder)
        elif way == "executable":
            compiled = jax.jit(run, donate_argnums=1).lower(weights, *state).compile()
            program = pickle.dumps(serialize(compiled))
        elif way == "exported with kernels":
            exported = jax.export.export(jax.jit(run), disabled_checks=ANY_CALL)(weights, *state)
            program = exported.serialize()
        else:
            leaves, structure = jax.tree.flatten(weights)
            on_leaves = jax.jit(lambda leaves, *state: run(structure.unflatten(leaves), *state))
            program = jax.export.export(on_leaves)(leaves, *state).serialize()
            (folder / "weights").write_bytes(pickle.dumps(jax.device_get(leaves)))
    (folder / "program").write_bytes(program)


def contest(way: str, scope: Scope) -> Contest:
    """The start counts from before Python's own, with the files in the system's cache."""
    script, starts, steps = SCRIPT.format(loader=LOADERS[way], tokens=TOKENS), [], []
    environment = os.environ | {"JAXQUANT_BACKEND": scope.backend}
    with tempfile.TemporaryDirectory() as folder:
        write(way, TINY if scope.quick else SMOLLM2_135M, Path(folder), scope.backend)
        for _ in range(1 if scope.quick else STARTS):
            start, command = time.time(), [sys.executable, "-c", script, folder]
            times = json.loads(subprocess.check_output(command, env=environment))
            starts.append(times[0] - start)
            steps += np.diff(times).tolist()
    token, first = statistics.median(steps), statistics.median(starts)
    return Contest({}, facts={"ms a token": 1e3 * token, "seconds to the first": first})


def cases(scope: Scope) -> Iterator[Case]:
    for way in LOADERS:
        yield Case(way, None, partial(contest, way, scope))
