"""Made be8ddaf/structures.pickle, with the package of that commit first on PYTHONPATH."""

import pickle
from pathlib import Path

import jax

FIXTURES = Path(__file__).parent / "be8ddaf"

if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    arrays = pickle.loads((FIXTURES / "objects.pickle").read_bytes())["arrays"]
    program = jax.export.export(jax.jit(lambda arrays: 0))(arrays).serialize()
    stored = {"structure": jax.tree.structure(arrays), "program": bytes(program)}
    (FIXTURES / "structures.pickle").write_bytes(pickle.dumps(stored))
