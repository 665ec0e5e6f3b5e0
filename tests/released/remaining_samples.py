"""What else the second release could store. Only its public names may be used here.

As a script, with the package of be8ddaf first on PYTHONPATH, it made their fixtures. Never make
them again with a later release.
"""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
from second_samples import FIXTURES, INT4, KEY, W, X, layer, pattern

import jaxquant as jq

FORMATS = (
    *("int3", "uint8", "binary", "nf4", "mxfp4", "nvfp4", "float16", "float8_e4m3fn", "q3_k"),
    jq.FloatFormat(3, 3),
    jq.Codebook([-1, 0, 0.25]),
)


def parameters(w):
    return [jq.calibrate(w, scheme) for scheme in (jq.Scheme("uint8", axis=0), "nvfp4", "q4_k")]


def nnx_models():
    """A layer with an adapter and one with a quantizer, whose leaves are in Flax's variables."""
    from flax import nnx

    linear = nnx.Linear(32, 4, kernel_init=lambda *_: jax.device_put(W.T), rngs=nnx.Rngs(0))
    small = jq.quantize_model(lambda m, x: m(x), linear, X, weights=INT4)
    learned = jq.add_quantizers(lambda m, x: m(x), linear, X, weights=INT4)
    return jq.add_adapters(small, 2, KEY), learned


def nnx_outputs(models):
    return jq.quantized(lambda m: m(X))(models[0]), jq.fake_quantize_tree(models[1])(X)


def _moved(tree):
    return jax.tree.map(lambda leaf: 0.9 * leaf + pattern(*leaf.shape) / 20, tree)


def main():
    arrays = jax.device_get(jq.load(FIXTURES / "arrays.safetensors"))
    bases = {name: arrays[name] for name in ("permuted", "dynamic", "static", "rotated")}
    bases["two levels"] = jax.device_get(jq.quantize(pattern(4, 256), "q4_k"))
    adapters = jax.device_get(_moved(jq.add_adapters(bases, 2, KEY)))
    reports = {
        "report": jq.analyze({"w": W}, ["int4", "nf4"]),
        "comparison": jq.compare(layer, W, arrays["dynamic"], [(X,)]),
        "explanation": jq.explain(lambda w, x: layer(w, x) + w.sum(), arrays["dynamic"], X),
    }
    params, models = parameters(pattern(2, 256)), _moved(nnx_models())
    formats = [jax.device_get(jq.quantize(pattern(1, 256), format)) for format in FORMATS]
    objects = {
        "adapters": adapters,
        "formats": formats,
        "params": jax.device_get(params),
        **reports,
    }
    inputs = {name: pattern(2, w.shape[1]) for name, w in bases.items()}
    values = {
        "adapters": {name: jq.quantized(layer)(w, inputs[name]) for name, w in adapters.items()},
        "formats": jq.dequantize_tree(formats),
        "params": jax.tree.leaves(params),
        "nnx": nnx_outputs(models),
    }
    values = jax.tree.map(np.asarray, values) | {name: x.records for name, x in reports.items()}
    # Each by itself, so that a test can tell which of them does not open.
    pickles = {name: pickle.dumps(x) for name, x in objects.items()}
    (FIXTURES / "remaining.pickle").write_bytes(pickle.dumps((pickles, values)))
    jq.save(FIXTURES / "params.safetensors", params)
    jq.save(FIXTURES / "nnx.safetensors", models)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FIXTURES.resolve() / "params", params)
    (FIXTURES / "params" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    main()
