"""Checkpoints that are read a tensor at a time, `target=`, `resume=` and keyword inputs."""

import weakref
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_close, floats

import jaxquant as jq
from jaxquant._ptq import budget, gptq, quantize_model
from jaxquant._ptq.journal import Journal

EMBED, GAIN = "model.embed_tokens.weight", "model.norm.weight"
LAYERS = [f"model.layers.{i}.mlp.up_proj.weight" for i in range(3)]
PARAMS = {name: floats(64, 64, seed=i) / 8 for i, name in enumerate(LAYERS)}
PARAMS |= {EMBED: floats(96, 64), GAIN: 1 + floats(64) / 8}
DATA = list(np.random.default_rng(0).integers(0, 96, (2, 80), np.int32))


def model(params, tokens):
    x = params[EMBED][tokens]
    for name in LAYERS:
        x += jnp.tanh(x @ params[name].T)
    return (x * params[GAIN][None]) @ params[EMBED].T / 8


def quantize(params=PARAMS, fn=model, **options):
    return jq.quantize_model(fn, params, DATA[0], **options)


class Lazy(Mapping):
    """Notes the most matrices that were in memory together."""

    def __init__(self, arrays):
        self.arrays, self.given, self.most = arrays, [], 0

    @property
    def shapes(self):
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in self.arrays.items()}

    def __getitem__(self, name):
        x = jax.tree.map(jnp.array, self.arrays[name])
        self.given += [weakref.ref(x)] if x.ndim > 1 else []
        self.most = max(self.most, sum(ref() is not None for ref in self.given))
        return x

    def __iter__(self):
        return iter(self.arrays)

    def __len__(self):
        return len(self.arrays)


WORK = {
    "minmax": {"weights": "q8_0"},
    "gptq": {"weights": jq.Scheme("int4", block_size=32), "method": "gptq", "data": DATA},
    "bits": {"weights": ["q4_0", "q8_0"], "bits": 7, "data": DATA},
    "static": {"weights": "q8_0", "activations": jq.Scheme("int8"), "data": DATA},
}


@pytest.mark.sampled
@pytest.mark.parametrize("work", WORK)
def test_a_checkpoint_gives_the_same_result_a_few_tensors_at_a_time(work, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES_IN_A_STAGE", 1 << 16)
    lazy = Lazy(PARAMS)
    small = quantize(lazy, **WORK[work])
    assert type(small) is dict
    assert_close(small, quantize(**WORK[work]), 0)
    assert lazy.most <= 3


def test_a_large_gradient_is_summed_in_bands(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_AT_ONCE", 0)
    x = floats(24, 5)
    assert_close(tuple(budget._squared_sums(x)), (np.square(x).sum(1), np.square(x).sum(0)))


def test_a_real_checkpoint_is_read(tmp_path):
    pytest.importorskip("safetensors")
    jq.save_checkpoint(tmp_path / "m.gguf", PARAMS, format="gguf")
    small = quantize(jq.load_checkpoint(tmp_path / "m.gguf"), weights="q8_0")
    assert_close(small, quantize(weights="q8_0"), 0)


def test_what_a_checkpoint_cannot_serve_is_refused():
    with pytest.raises(ValueError, match=r"embed_tokens.weight' is quantized.*dict\(params\)"):
        quantize(Lazy(PARAMS | {EMBED: jq.quantize(PARAMS[EMBED], "q8_0")}))


TARGETED = [
    ("gguf", {}),
    ("gguf", {"bits": 6}),
    ("gguf", {"weights": {EMBED: "int8", "*": "int4"}, "activations": "int8"}),
    ("compressed-tensors", {"bits": 17}),
    ("compressed-tensors", {"weights": {EMBED: None, "*": "mxfp4"}}),
    ("compressed-tensors", {"weights": {EMBED: None, "*": "float8_e4m3fn"}}),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("target", "options"), TARGETED)
def test_a_result_for_a_target_is_written_as_it_is(target, options, tmp_path):
    pytest.importorskip("safetensors")
    small, path = quantize(target=target, **options), tmp_path / f"m.{target}"
    jq.save_checkpoint(path, small, format=target)
    written = dict(jq.load_checkpoint(path))
    assert all(isinstance(written[name], jq.QArray) for name in LAYERS)
    assert_close(jq.dequantize_tree(written), jq.dequantize_tree(small), 0)


def test_rows_too_short_for_a_type_of_gguf_get_llama_quantizes_choice_or_floats():
    params = {"short": floats(40, 64), "odd": floats(8, 40)}

    def make(params):
        def fn(p, x):
            return x @ p["short"].T @ p["odd"].T

        return jq.quantize_model(fn, params, floats(2, 64), weights="q4_k", target="gguf")

    with pytest.warns(UserWarning, match="(?s)'odd': floats.*'short': .*q5_0"):
        small = jax.eval_shape(make, params)
    assert small["short"].scheme == jq.Scheme("q5_0")
    assert not isinstance(small["odd"], jq.QArray)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "onnx"}, "`target` must be one of"),
        ({"target": "gguf", "weights": "nf4"}, "GGUF has no type for"),
        ({"target": "compressed-tensors", "weights": "q4_k"}, "cannot take"),
        ({"target": "compressed-tensors", "activations": "int8"}, "`activations` must be None"),
        ({"target": "gguf", "activations": jq.Scheme("int8")}, "must be None or 'int8'"),
        ({"target": "gguf", "fn": lambda p, t: p[EMBED][t] @ p[LAYERS[0]]}, r"as \(out, in\)"),
        ({"resume": ""}, "`resume` must name a folder"),
        ({"resume": __file__}, "`resume` must name a folder"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_weight_is_read(options, message):
    lazy = Lazy(PARAMS)
    with pytest.raises(ValueError, match=message):
        quantize(lazy, **options)
    assert not lazy.given


def interrupt(folder, monkeypatch, after, **options):
    put = Journal.put

    def failing(journal, *args, **notes):
        put(journal, *args, **notes)
        if len(list(folder.glob("*.progress"))) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "put", failing)
        quantize(resume=folder, **options)


def count_work(monkeypatch):
    calls = []
    for module, name in (quantize_model, "quantize_weight"), (gptq, "cost_of"):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=function: calls.append(1) or f(*a))
    return calls


@pytest.mark.sampled
@pytest.mark.parametrize(("work", "left"), [("minmax", 2), ("gptq", 2), ("bits", 3)])
def test_interrupted_work_goes_on_with_the_same_result(work, left, tmp_path, monkeypatch):
    expected, folder = quantize(**WORK[work]), tmp_path / "progress"
    interrupt(folder, monkeypatch, 2, **WORK[work])
    calls = count_work(monkeypatch)
    assert_close(quantize(resume=folder, **WORK[work]), expected, 0)
    assert len(calls) == left
    assert not folder.exists()


OTHERS = {
    "weights": {"weights": jq.Scheme("q5_0")},
    "values": {"params": PARAMS | {LAYERS[0]: -PARAMS[LAYERS[0]]}},
    "function": {"fn": lambda params, tokens: 2 * model(params, tokens)},
}


@pytest.mark.parametrize("other", [*OTHERS, "damage"])
def test_progress_of_another_call_or_a_damaged_file_is_not_used(other, tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch, 2, weights="q8_0")
    (tmp_path / "notes.txt").write_text("mine")
    if other == "damage":
        for path in tmp_path.glob("*.progress"):
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    calls = count_work(monkeypatch)
    quantize(resume=tmp_path, **{"weights": "q8_0"} | OTHERS.get(other, {}))
    assert len(calls) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_padding_under_an_attention_mask_does_not_count():
    def fn(w, x, *, attention_mask):
        return x @ w.T * attention_mask[:, None].astype(x.dtype)

    def by_gptq(x, mask):
        data = [(x, {"attention_mask": mask})]
        options = {"weights": jq.Scheme("int4", block_size=32), "method": "gptq", "data": data}
        return jq.quantize_model(fn, PARAMS[LAYERS[0]], x, attention_mask=mask, **options)

    x, mask = floats(96, 64), np.arange(96) < 80
    padded, zeros = (np.where(mask[:, None], x, np.float32(fill)) for fill in (9, 0))
    assert_close(by_gptq(padded, mask), by_gptq(zeros, np.ones(96, bool)), 0)
    with pytest.raises(ValueError, match="Keyword inputs count as one"):
        jq.quantize_model(fn, x, x, attention_mask=mask, method="mse", data=[(x,)])
