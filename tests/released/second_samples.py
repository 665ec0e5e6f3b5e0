"""What the fixtures of the second release hold. Only its public names may be used here."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxquant as jq

FIXTURES = Path(__file__).with_name("be8ddaf")
KEY = jax.random.key(0)


def pattern(*shape):
    return ((np.arange(np.prod(shape), dtype=np.float32) * 37 % 101 - 40) / 64).reshape(shape)


W, HEADS, X = pattern(4, 32), pattern(32, 2, 4), pattern(2, 32)[::-1]
INT4, NF4 = jq.Scheme("int4", block_size=16, scale_dtype="float16"), jq.Scheme("nf4", block_size=16)
QUANTIZERS = {
    "scales": (jq.Scheme("uint4", block_size=16, scale_dtype="float16"), "scales"),
    "codebook": (NF4, "codebook"),
    "rounding": (INT4, "rounding"),
    "recalibrated": (INT4, None),
}


def layer(w, x):
    return x @ w.T


def model(params, x):
    heads = jnp.einsum("td,dhk->thk", x, params["heads"])
    return heads, *(layer(params[name], x) for name in ("first", "tied", "plain", "frozen"))


def settings():
    return {
        "schemes": [
            *map(jq.Scheme, ("q4_k", "q5_1", "iq4_xs", "binary")),
            jq.Scheme("nvfp4", divide_by_tensor_scale=True),
        ],
        "recipe": jq.Recipe(
            INT4, INT4, rounding={"weights": "stochastic"}, hadamard=16, rules={"head": None}
        ),
    }


def base():
    weights = {"first": W, "tied": W, "plain": -W, "frozen": 2 * W, "heads": HEADS}
    return jq.quantize_model(model, weights, X, weights=NF4)


def adapters(base):
    return jq.add_adapters(base, {"frozen": None, "*": 2}, KEY, alpha=6)


def quantizers(w):
    def tied(params, x):
        return [layer(w, x) for w in params]

    return {
        name: jq.add_quantizers(tied, [w, w], X, weights=scheme, learn=learn)
        for name, (scheme, learn) in QUANTIZERS.items()
    }


OPTIMIZER = jq.compress_state(optax.adam(1e-3), min_size=64)


def states(w):
    recipe = jq.Recipe(jq.Scheme("float8_e4m3fn"), jq.Scheme("float8_e4m3fn"))
    return {
        "range": jq.RunningRange.start(jq.Scheme("uint8", axis=0), W.shape, decay=0.5),
        "optimizer": OPTIMIZER.init({"w": w}),
        "history": jq.AmaxHistory.start(
            lambda params, x: layer(params["w"], x).sum(), recipe, {"w": w}, X, window=2
        ),
    }


def values(part, tree):
    """The floats that a part stands for, as a list."""
    if part == "quantizers":
        tree = jq.fake_quantize_tree(tree)
    elif part == "states":
        adam = tree["optimizer"][0]
        moments = [moment["w"].dequantize() for moment in (adam.mu, adam.nu)]
        tree = tree["range"].params, moments, tree["history"].maxima
    return jax.tree.leaves(jq.dequantize_tree(tree))
