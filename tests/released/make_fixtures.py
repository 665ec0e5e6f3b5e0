"""Made the folder 0.1.0, with the package of commit dcd1698 first on PYTHONPATH.

The point of the fixtures is that old code wrote them. Never make them again with a later release.
"""

import json
import pickle

import jax
import orbax.checkpoint as ocp
from released_samples import (
    FIXTURES,
    FORMATS,
    SCHEMES,
    X,
    arrays,
    digests,
    running_range,
)

import jaxquant as jq


def write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    FIXTURES.mkdir()
    tree, seen = arrays(), running_range()
    report = jq.analyze({"w": X}, {name: SCHEMES[name] for name in ("blocks", "ternary")})

    jq.save(FIXTURES / "arrays.safetensors", tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FIXTURES.resolve() / "orbax", {"arrays": tree, "range": seen})
    # Only its presence counts, and it names the folder on this machine.
    (FIXTURES / "orbax/commit_success.txt").write_text("")
    # NumPy leaves, since whether a pickled JAX array opens is up to JAX.
    objects = jax.device_get({"arrays": tree, "range": seen})
    objects |= {"schemes": SCHEMES, "formats": FORMATS, "report": report}
    (FIXTURES / "objects.pickle").write_bytes(pickle.dumps(objects))

    write_json("leaves.json", digests(tree))
    write_json("values.json", digests(jq.dequantize_tree(tree)))
    write_json("range.json", digests({"range": seen, "params": seen.params}))
    write_json("report.json", {"records": report.records, "totals": report.totals})


if __name__ == "__main__":
    main()
