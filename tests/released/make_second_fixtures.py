"""Made the folder be8ddaf, with the package of that commit first on PYTHONPATH.

The point of the fixtures is that old code wrote them. Never make them again with a later release.
"""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import second_samples as samples
from second_samples import FIXTURES, INT4, OPTIMIZER, W, X, layer, pattern

import jaxquant as jq


def trained(tree, size):
    """As under weight decay, and with other steps for each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    steps = [np.roll(pattern(*leaf.shape), i) * size for i, leaf in enumerate(leaves)]
    return structure.unflatten([0.9 * x + step for x, step in zip(leaves, steps, strict=True)])


def arrays(quantizers):
    def quantized(**options):
        return jq.quantize_model(layer, W, X, weights=INT4, **options)

    schemes = samples.settings()["schemes"]
    return {
        "presets": [jq.quantize(pattern(1, 256), scheme) for scheme in schemes],
        "permuted": jq.quantize(W, INT4).permuted(np.arange(32)[::-1]),
        "dynamic": quantized(activations="int8"),
        "static": quantized(activations=jq.Scheme("uint8"), data=[(X,)]),
        "rotated": quantized(activations="int8", spread_outliers=True, data=[(X,)]),
        "learned": jq.merge_quantizers(quantizers["codebook"])[0],
    }


def states():
    start = samples.states(W)
    return {
        "range": start["range"].update(W),
        "optimizer": OPTIMIZER.update({"w": W}, start["optimizer"])[1],
        "history": trained(start["history"], 1),
    }


def main():
    FIXTURES.mkdir()
    base, quantizers = samples.base(), trained(samples.quantizers(W), 0.05)
    parts = {
        "arrays": arrays(quantizers),
        "base": base,
        "adapters": trained(samples.adapters(base), 0.25),
        "quantizers": quantizers,
        "states": states(),
    }
    for name, tree in parts.items():
        jq.save(FIXTURES / f"{name}.safetensors", tree)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(FIXTURES.resolve() / name, tree)
        # Only its presence counts, and it names the folder on this machine.
        (FIXTURES / name / "commit_success.txt").write_text("")
    values = {name: jax.device_get(samples.values(name, tree)) for name, tree in parts.items()}
    (FIXTURES / "values.pickle").write_bytes(pickle.dumps(values))
    # NumPy leaves, since whether a pickled JAX array opens is up to JAX.
    objects = jax.device_get(parts)
    on_host = jax.tree.structure(samples.adapters(objects["base"]))
    objects["adapters"] = on_host.unflatten(jax.tree.leaves(objects["adapters"]))
    (FIXTURES / "objects.pickle").write_bytes(pickle.dumps(objects | samples.settings()))


if __name__ == "__main__":
    main()
