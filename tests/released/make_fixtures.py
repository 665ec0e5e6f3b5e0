"""Made the folder 0.1.0, with the package of commit dcd1698 first on PYTHONPATH.

The point of the fixtures is that old code wrote them. Never make them again with a later release.
"""

import dataclasses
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
    parameters,
    running_range,
)

import jaxquant as jq

# Users get these from functions, so their constructors are not public.
NOT_CONSTRUCTED = (jq.QArray, jq.Report, jq.RunningRange)


def public_names():
    """Each public name with its parameters, or with None if it is not called."""
    values = {name: getattr(jq, name) for name in jq.__all__ if name != "compat"}
    values |= {f"compat.{name}": getattr(jq.compat, name) for name in jq.compat.__all__}
    for name, value in values.items():
        yield name, None if value in NOT_CONSTRUCTED else parameters(value)
        if not isinstance(value, type):
            continue
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = {field.name: None for field in fields} | {
            member: getattr(value, member) for member in vars(value)
        }
        for member, held in members.items():
            if not member.startswith("_"):
                yield f"{name}.{member}", parameters(held) if callable(held) else None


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
    write_json("signatures.json", dict(public_names()))


if __name__ == "__main__":
    main()
