"""Adapters that peft saved merge to the weights that peft gives, and are written back alike."""

import json
import shutil

import jax
import numpy as np
import pytest
from peft_samples import FOLDER

import jaxquant as jq

load_file = pytest.importorskip("safetensors.numpy").load_file
KEY, W = jax.random.key(0), np.ones((8, 16), np.float32)
TENSORS = "adapter_model.safetensors"


def weights(model):
    pairs = load_file(FOLDER / model / "before_and_after.safetensors")
    return ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))


def as_flax(weights):
    return {
        name.removesuffix(".weight"): {"embedding": w} if "embed" in name else {"kernel": w.T}
        for name, w in weights.items()
    }


LAYOUTS = {
    "float": lambda weights: weights,
    "quantized": lambda weights: jq.quantize_tree(weights, "int16"),
    "stored transposed": lambda weights: {
        name: jq.quantize(w.T, "int16").T for name, w in weights.items()
    },
}


@pytest.mark.parametrize(
    ("model", "layout"), [*((m, x) for m in ("llama", "gpt2") for x in LAYOUTS), ("llama", "flax")]
)
def test_both_ways(model, layout, tmp_path):
    before, after = weights(model)
    base = LAYOUTS.get(layout, as_flax)(before)
    params = jq.load_adapters(FOLDER / model, base)
    jq.save_adapters(tmp_path, params, fan_in_fan_out=model == "gpt2")
    for tree in params, jq.load_adapters(tmp_path, base):
        jax.tree.map(
            lambda found, expected: np.testing.assert_allclose(found, expected, atol=1e-5),
            jax.jit(jq.merge_adapters)(tree),
            as_flax(after) if layout == "flax" else after,
        )
    theirs = load_file(FOLDER / model / TENSORS)
    factors = {name: x for name, x in theirs.items() if "lora" in name}
    np.testing.assert_equal(load_file(tmp_path / TENSORS), factors)


def test_other_paths_are_renamed(tmp_path):
    params, rename = jq.add_adapters([W], 2, KEY), "layers.{}.up.weight".format
    with pytest.raises(ValueError, match="Pass `rename`"):
        jq.save_adapters(tmp_path, params)
    jq.save_adapters(tmp_path, params, rename=rename)
    with pytest.raises(ValueError, match=r"layers\.0\.up\.lora_A.*pass `rename`"):
        jq.load_adapters(tmp_path, [W])
    np.testing.assert_equal(
        *(np.array(p[0].down) for p in (params, jq.load_adapters(tmp_path, [W], rename=rename)))
    )
    with pytest.raises(ValueError, match="do not fit the weight at '0'"):
        jq.load_adapters(tmp_path, [W.T], rename=rename)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"alora_invocation_tokens": [1]},
    ],
    ids=str,
)
def test_variants_are_refused(setting, tmp_path):
    path = shutil.copytree(FOLDER / "gpt2", tmp_path / "lora") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(ValueError, match=f"Only plain LoRA.*{next(iter(setting))}"):
        jq.load_adapters(path.parent, next(weights("gpt2")))


def test_what_the_format_cannot_hold_is_not_lost_in_silence(tmp_path):
    for base, message in [
        ({"a.weight": W, "b.weight": W}, "is tied"),
        ({"embed_tokens.weight": W, "norm.weight": W[0]}, "also the model's output layer"),
        ({"a.weight": np.stack([W, W])}, "has the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            jq.save_adapters(tmp_path, jq.add_adapters(base, 2, KEY))
    base = {"a.weight": W, "a.bias": W[0]}
    with pytest.warns(UserWarning, match=r"training of 'a\.bias' is left out"):
        jq.save_adapters(tmp_path, jq.add_adapters(base, 2, KEY))
    jq.save_adapters(tmp_path, jq.add_adapters(base, 2, KEY, freeze_rest=True))


def test_each_module_of_gpt2_lies_as_its_class_has_it(tmp_path):
    shapes = {"h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8), "lm_head": (8, 8)}
    base = {f"{name}.weight": np.zeros(shape, "f4") for name, shape in shapes.items()}
    params = jq.add_adapters(base, {"*c_proj*": 2, "lm_head*": 2}, KEY)
    jq.save_adapters(tmp_path, params)
    saved = load_file(tmp_path / TENSORS)
    conv1d, linear = params["h.0.attn.c_proj.weight"], params["lm_head.weight"]
    np.testing.assert_equal(saved["base_model.model.h.0.attn.c_proj.lora_B.weight"], conv1d.down.T)
    np.testing.assert_equal(saved["base_model.model.lm_head.lora_A.weight"], linear.down)
    path = tmp_path / "adapter_config.json"
    for flag in True, False:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"fan_in_fan_out": flag}))
        jax.tree.map(np.testing.assert_array_equal, jq.load_adapters(tmp_path, base), params)


def test_a_checkpoint_serves_as_the_dict_of_its_tensors(tmp_path):
    def fn(params, x):
        return x @ params["a.weight"].T

    jq.save(tmp_path / "small", {"a.weight": jq.quantize(W / 3, "int4", 0.25)})
    checkpoint = jq.load_checkpoint(tmp_path / "small")
    jq.save_adapters(tmp_path, jq.add_adapters(checkpoint, 2, KEY))
    trees = jq.load_adapters(tmp_path, checkpoint), jq.add_quantizers(fn, checkpoint, W)
    for tree in checkpoint, *trees:
        assert jq.compare(fn, {"a.weight": W / 2}, tree, [W]).loss == 16
