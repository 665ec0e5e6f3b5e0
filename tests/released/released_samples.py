"""What the fixtures hold, and how it is described. Only public names of 0.1.0 may be used here."""

import hashlib
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq

FIXTURES = Path(__file__).with_name("0.1.0")

# Rows of 38 end within a block, and within a byte of 2- or 6-bit codes.
X = (np.arange(4 * 38, dtype=np.float32).reshape(4, 38) * 37 % 101 - 40) / 16

FORMATS = {
    "e3m3": jq.FloatFormat(3, 3, bias=2, specials="none"),
    "ternary": jq.Codebook([-1, 0, 0.25]),
}
SCHEMES = {
    **{name: jq.Scheme(name) for name in ("int2", "uint6", "int8", "uint12", "int32")},
    **{name: jq.Scheme(name) for name in ("float8_e4m3fnuz", "float16")},
    **{name: jq.Scheme(name) for name in ("mxfp8", "mxfp4", "nvfp4", "nf4")},
    **{name: jq.Scheme(format) for name, format in FORMATS.items()},
    "ceil": jq.Scheme("mxfp6_e2m3", scale_rule="ceil"),
    "channels": jq.Scheme("int8", axis=0, symmetric=False, convention="fbgemm"),
    "blocks": jq.Scheme("uint4", block_size=8, scale_dtype="float16", convention="torch"),
    "tiles": jq.Scheme("float8_e5m2", block_size=(2, 16), scale_dtype="bfloat16"),
    "narrow": jq.Scheme("int3", axis=(0, 1), narrow_range=True, convention="tflite"),
    "batched": jq.Scheme("int4", batch_dims=1, scale_dtype="float8_e4m3fn"),
}


def arrays():
    """A tree of every kind of QArray, which a file, a pickle and Orbax can all hold."""
    tree = {name: jq.quantize(X, scheme) for name, scheme in SCHEMES.items()}
    return tree | {
        "transposed": jq.quantize(X[::-1], SCHEMES["blocks"]).T,
        "scalar": jq.quantize(X[0, 0], "int4"),
        "from_bfloat16": jq.quantize(X.astype(jax.numpy.bfloat16), "int8"),
        "params": jq.calibrate(X, SCHEMES["channels"]),
        "two_level_params": jq.calibrate(X, "nvfp4"),
    }


def running_range():
    return jq.RunningRange.start(jq.Scheme("uint8", axis=0), X.shape, decay=0.5).update(X)


def digests(tree):
    """The dtype, shape and a hash of the bits of each leaf, by path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): (
            f"{leaf.dtype}{list(leaf.shape)} "
            f"{hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest()[:16]}"
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
