"""Runs that the second release left half done. Only its public names may be used here.

As a script, with the package of be8ddaf first on PYTHONPATH, it made their fixtures. Never make
them again with a later release.
"""

import jax
import optax
import orbax.checkpoint as ocp
from second_samples import FIXTURES, INT4, W, X, adapters, base, layer

import jaxquant as jq

# The frozen scales had 40 floats, which stayed under `min_size`, and now have 136.
OPTIMIZER = jq.compress_state(optax.MultiSteps(optax.adamw(0.01), 2), min_size=64)
MX = {"scales": "scales", "rounding": "rounding", "recalibrated": None}


def start(w):
    tree = jq.add_quantizers(layer, w, X, weights=INT4, learn="rounding")
    return tree, OPTIMIZER.init(tree)


@jax.jit
def step(tree, state):
    grads = jax.grad(lambda tree: (layer(jq.fake_quantize_tree(tree, soft=True), X) ** 2).sum())
    updates, state = OPTIMIZER.update(grads(tree), state, tree)
    return optax.apply_updates(tree, updates), state


def moments_of_adapters(tree):
    """The tree is its own gradient."""
    optimizer = jq.compress_state(optax.scale_by_adam(), min_size=64)
    return optimizer.update(tree, optimizer.init(tree))[1].mu


def mx_quantizer(w, learn, weights="mxfp8"):
    return jq.add_quantizers(layer, w, X, weights=weights, learn=learn)


def main():
    run = step(*step(*step(*start(W))))
    jq.save(FIXTURES / "run.safetensors", run)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FIXTURES.resolve() / "run", run)
    (FIXTURES / "run" / "commit_success.txt").write_text("")
    values = {"accumulated": run[1].acc_grads.logits.dequantize(), "next": step(*run)[0].logits}
    moments = moments_of_adapters(adapters(base()))
    jq.save(FIXTURES / "adapter_moments.safetensors", moments)
    values |= {name: moments[name].down.dequantize() for name in ("first", "tied", "heads")}
    for name, learn in MX.items():
        # Its largest values lie where the two rules for MX scales differ.
        tree = mx_quantizer(W * 1.05, learn)
        jq.save(FIXTURES / f"mx_{name}.safetensors", tree)
        values[name] = jq.fake_quantize_tree(tree)
    jq.save(FIXTURES / "resumed_values.safetensors", values)


if __name__ == "__main__":
    main()
