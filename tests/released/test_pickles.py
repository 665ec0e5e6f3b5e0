"""The releases' pickles open in a process that has imported nothing, and so do new ones."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from second_samples import FIXTURES, layer, pattern

import jaxquant as jq

PICKLES, VALUES = pickle.loads((FIXTURES / "remaining.pickle").read_bytes())
EVERY_PICKLE = [
    *PICKLES.values(),
    *(path.read_bytes() for path in Path(__file__).parent.glob("*/objects.pickle")),
]


def paths_in(pickles):
    """The module and the name of each of our classes that they hold."""
    paths = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add((module, name))
            return super().find_class(module, name)

    for data in pickles:
        Recorder(io.BytesIO(data)).load()
    return sorted(path for path in paths if path[0].startswith("jaxquant"))


# Whichever path comes first imports jaxquant. All others must then be there without an import.
FIRST_IMPORT = """
import pickle, sys

paths = pickle.load(sys.stdin.buffer)
assert "jaxquant" not in sys.modules
for module, name in paths:
    pickle.loads(f"c{module}\\n{name}\\n.".encode())
    assert all(module in sys.modules for module, _ in paths)
"""


def test_each_class_is_found_before_jaxquant_is_imported():
    paths = paths_in(EVERY_PICKLE)
    assert len(paths) == 32 and paths[0][0] == "jaxquant._calibrate.running_range"  # It is gone.
    subprocess.run([sys.executable, "-c", FIRST_IMPORT], input=pickle.dumps(paths), check=True)


@pytest.mark.parametrize("name", ["report", "comparison", "explanation"])
def test_reports_keep_their_records(name):
    report = pickle.loads(PICKLES[name])
    for record, old in zip(report.records, VALUES[name], strict=True):
        np.testing.assert_equal({key: record[key] for key in old}, old)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_every_kind_of_format():
    found = jax.jit(jq.dequantize_tree)(pickle.loads(PICKLES["formats"]))
    jax.tree.map(assert_same_bits, found, VALUES["formats"])


def test_parameters():
    found = jax.tree.leaves(pickle.loads(PICKLES["params"]))
    jax.tree.map(assert_same_bits, found, VALUES["params"])


@pytest.mark.parametrize("base", VALUES["adapters"])
def test_adapters_on_every_kind_of_base(base):
    w = pickle.loads(PICKLES["adapters"])[base]
    found = jax.jit(jq.quantized(layer))(w, pattern(2, w.shape[1]))
    np.testing.assert_allclose(found, VALUES["adapters"][base], atol=1e-4)


def test_new_pickles_name_no_module_that_may_move():
    objects = list(map(pickle.loads, EVERY_PICKLE))
    quantizers = pickle.loads((FIXTURES / "objects.pickle").read_bytes())["quantizers"]
    # NNX keeps structures in its graphs.
    structure = jax.tree.structure((objects[list(PICKLES).index("adapters")], quantizers))
    fresh = [jq.merge_quantizers(quantizers["codebook"]), structure, jq.Recipe.preset("nvfp4")]
    modules = {module for module, _ in paths_in(map(pickle.dumps, [*objects, *fresh]))}
    assert modules == {"jaxquant", "jaxquant._pickled"}
