"""Made be8ddaf/flattened.pickle, with the package of that commit first on PYTHONPATH.

People also pickle a tree as its leaves and its `PyTreeDef`, which holds each node's static fields
in their order of the time.
"""

import pickle

import jax
from second_samples import FIXTURES

objects = pickle.loads((FIXTURES / "objects.pickle").read_bytes())
(FIXTURES / "flattened.pickle").write_bytes(pickle.dumps(jax.tree.flatten(objects)))
