"""The `jaxquant` command."""

import os
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from gguf_models import CONFIG, TOKENIZER, WEIGHTS, write_json

import jaxquant as jq
from jaxquant._cli.main import main
from jaxquant._types.qarray import with_activations

save_file = pytest.importorskip("safetensors.numpy").save_file

DOWN, KEYS = (f"model.layers.0.{name}_proj.weight" for name in ("mlp.down", "self_attn.k"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside the folder "in", and gives its output with single spaces."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "in").mkdir()
    save_file(WEIGHTS, folder / "model.safetensors")
    write_json(folder / "config.json", CONFIG)
    write_json(folder / "tokenizer.json", TOKENIZER)

    def run(line):
        main(line.split())
        printed = capsys.readouterr()
        run.errors = printed.err
        return re.sub(" +", " ", printed.out).splitlines()

    return run


def test_alone_it_shows_versions_and_backends(run):
    lines = run("")
    assert lines[0] == f"jaxquant {jq.__version__}"
    assert " jax available" in lines


def test_inspect(run):
    lines = run("inspect in")
    assert f"{DOWN} [32, 256] bfloat16 16.00 16,384" in lines
    assert lines[-1] == "(all) 12 28,256 16.00 56,512"
    assert "model_type = 'llama'" in run("inspect in --metadata")


def test_inspect_reads_only_the_header_of_a_saved_tree(run, tmp_path):
    shapes = jax.eval_shape(lambda: jq.quantize(WEIGHTS[DOWN], "q4_k"))
    q = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    jq.save("tree", {"layers": [{"w": q, "t": q.T}], "step": 7, "a\nb": jnp.ones(3, jnp.int4)})
    data = (tmp_path / "tree").read_bytes()
    (tmp_path / "tree").write_bytes(data[:-99] + bytes(99))
    assert run("inspect tree")[1:4] == [
        "layers/0/w [32, 256] q4_k 4.50 4,608",
        "layers/0/t [256, 32] Scheme('q4_k', axis=0) 4.50 4,608",
        "'a\\nb' [3] int4 8.00 3",
    ]
    assert run("inspect tree --metadata") == ["step = 7"]


def test_convert_quantizes_for_llama_cpp(run):
    run("convert in out.gguf --weights Q4_K --keep *[qvoep]_proj.*")
    assert f"Given q5_0, as their rows are no multiple of 256: {KEYS!r}.\n" in run.errors
    out = jq.load_checkpoint("out.gguf", names="transformers")
    assert out.metadata["tokenizer.ggml.tokens"][3] == "ab"
    schemes = {DOWN: "q4_k", KEYS: "q5_0", "model.embed_tokens.weight": "q8_0"}
    schemes["lm_head.weight"] = "q8_0"
    for name, weight in WEIGHTS.items():
        if name in schemes:
            expected = jq.dequantize(jq.quantize(weight, schemes[name]), "float32")
            assert_same_bits(jq.dequantize(out[name]), expected)
        else:
            assert_same_bits(out[name], np.float32(weight) if weight.ndim == 1 else weight)


@pytest.mark.parametrize(("name", "held_as"), [("int4", "q4_0"), ("int5", "q5_0")])
def test_a_name_means_in_gguf_what_it_does_in_a_folder(name, held_as, run):
    for out in "out.gguf", "out":
        run(f"convert in {out} --weights {name}")
    q = jq.load_checkpoint("out.gguf", names="transformers")[DOWN]
    assert q.scheme == jq.Scheme(held_as)
    assert_same_bits(jq.dequantize(q), jq.dequantize(jq.load_checkpoint("out")[DOWN], "float32"))


def test_convert_changes_containers_and_no_value(run, tmp_path):
    run("convert in folder --weights int4 --block-size 128 --quiet")
    assert (tmp_path / "folder/tokenizer.json").exists()
    run("convert folder a.gguf")
    run("convert a.gguf b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    run("convert b.gguf c.safetensors")
    run("convert c.safetensors d.gguf")
    q = jq.quantize(WEIGHTS[DOWN], jq.Scheme("int4", block_size=128, scale_dtype="float16"))
    last = jq.load_checkpoint("d.gguf")["blk.0.ffn_down.weight"]
    assert_same_bits(jq.dequantize(last), jq.dequantize(q, "float32"))
    with pytest.raises(SystemExit, match="needs a float model"):
        run("convert a.gguf e.gguf --weights q4_0")
    with pytest.raises(SystemExit, match="needs the config"):
        run("convert a.gguf other")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect missing.gguf", "no file or folder"),
        ("inspect out.gguf", "cannot be read as GGUF"),
        ("convert in out.gguf --weights nf4", "GGUF has no nf4"),
        ("convert in out.gguf --weights q4_0 --block-size 64", "fixed blocks"),
        ("convert in out.gguf --keep x", "need --weights"),
        ("convert in out.gguf --weights q4_0 --keep x --force", "'x' matches no tensor"),
        ("convert in out.onnx", "OUT must be"),
        ("convert in nowhere/out.gguf", "folder does not exist"),
        ("convert in in --weights int8", "would replace IN"),
        ("convert in in/model.safetensors --weights int8", "would replace IN"),
        ("convert in out --weights int4 --block-size 0", "at least 1"),
        ("convert in out --weights int4 --block-size 100", "no float matrix that int4 fits"),
        ("convert in out.gguf --weights q8_0 --force", "'model.embed_tokens.weight' holds NaN"),
        ("convert in out.safetensors --weights int8", "holds NaN"),
        ("convert in out.gguf", "exists. Pass --force"),
    ],
)
def test_an_error_is_one_line_and_leaves_the_files_alone(line, message, run, tmp_path):
    name = "model.embed_tokens.weight"
    save_file(WEIGHTS | {name: np.full_like(WEIGHTS[name], np.nan)}, "in/model.safetensors")
    (tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(SystemExit, match=f"^jaxquant: .*{message}.*$"):
        run(line)
    assert sorted(os.listdir()) == ["in", "out.gguf"]
    assert (tmp_path / "out.gguf").read_bytes() == b"old"


@pytest.mark.parametrize(
    "line",
    [
        "one one/a.gguf",
        "one link.gguf",
        "two/a-00001-of-00002.gguf two/a-00002-of-00002.gguf",
        "in/model.safetensors.index.json in/model.safetensors",
        ". in --file in/model.safetensors",
        "links in",
        "links .",
        "in/model.safetensors in",
        "relay/model.safetensors links",
    ],
)
def test_no_file_of_in_is_replaced_however_it_is_named(line, run, tmp_path):
    for name in "one/a", "two/a-00001-of-00002", "two/a-00002-of-00002":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        jq.save_checkpoint(f"{name}.gguf", {name: WEIGHTS[DOWN]}, format="gguf")
    (tmp_path / "link.gguf").symlink_to("one/a.gguf")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/model.safetensors").symlink_to("../in/model.safetensors")
    (tmp_path / "relay").mkdir()
    (tmp_path / "relay/model.safetensors").symlink_to("../links/model.safetensors")
    places = dict.fromkeys(WEIGHTS, "model.safetensors")
    write_json(tmp_path / "in/model.safetensors.index.json", {"weight_map": places})
    with pytest.raises(SystemExit, match="would replace IN"):
        run(f"convert {line} --weights q8_0 --force")


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["int4", "int8", "uint4", "float8_e4m3fn", "mxfp8"])
def test_a_name_means_what_it_does_for_quantize_model(name, run):
    def model(params, tokens, x):
        return x @ params["w"].T + params["table"][tokens] @ params["table"].T

    table, w = WEIGHTS["model.embed_tokens.weight"], WEIGHTS[DOWN][:8]
    save_file({"model.embed_tokens.weight": table, DOWN: w}, "in/model.safetensors")
    run(f"convert in out.safetensors --weights {name} --embeddings {name} --quiet")
    arguments = {"table": table, "w": w}, jnp.zeros(1, int), w[:1]
    expected = jq.quantize_model(model, *arguments, weights={"table": name, "w": name})
    out = jq.load("out.safetensors")
    for ours, theirs in (DOWN, "w"), ("model.embed_tokens.weight", "table"):
        assert_same_bits(out[ours].scale, expected[theirs].scale)
        assert_same_bits(jq.dequantize(out[ours]), jq.dequantize(expected[theirs]))


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_fused_projections_share_the_tensor_scale_of_their_largest(method, run):
    gate, up = (DOWN.replace("down", name) for name in ("gate", "up"))
    larger = (WEIGHTS[KEYS] * 3).astype(WEIGHTS[KEYS].dtype)
    save_file({gate: WEIGHTS[KEYS], up: larger}, "in/model.safetensors")
    run(f"convert in out --weights nvfp4 --method {method} --quiet")
    both = np.vstack([WEIGHTS[KEYS], larger])
    scheme = jq.Scheme("nvfp4", divide_by_tensor_scale=True)
    expected = jq.dequantize(jq.quantize_tree(both, scheme, method=method))
    out = jq.dequantize_tree(dict(jq.load_checkpoint("out")))
    assert_same_bits(np.vstack([out[gate], out[up]]), expected)


def test_what_stays_float_is_named_once_even_if_quiet(run):
    x = WEIGHTS[DOWN]
    floats = {"conv1.weight": x.reshape(32, 8, 32), "dense.kernel": x, "h.0.c_fc.weight": x}
    floats |= {"mlp.gate.weight": x, "odd.weight": x[:, :40].copy(), "wte.weight": x}
    save_file(floats | {DOWN: x}, "in/model.safetensors")
    run("convert in out --weights int4 --embeddings int8 --quiet")
    out = jq.load_checkpoint("out")
    assert DOWN not in run.errors
    for name, tensor in floats.items():
        assert run.errors.count(repr(name)) == 1
        assert_same_bits(out[name], tensor)


def test_a_tensor_is_not_known_by_the_modules_above_it(run):
    names = "roberta_prelayernorm.dense.weight", "embedder.layers.0.dense.weight"
    save_file(dict.fromkeys(names, WEIGHTS[DOWN]), "in/model.safetensors")
    run("convert in out --weights int8")
    assert all(isinstance(q, jq.QArray) for q in jq.load_checkpoint("out").values())


def test_a_long_list_of_floats_is_given_by_kind(run):
    floats = {f"layers.{i}.conv.weight": np.ones((2, 2, 2), "f") for i in range(20)}
    save_file(floats | {DOWN: WEIGHTS[DOWN]}, "in/model.safetensors")
    run("convert in out --weights int8 --quiet")
    assert run.errors.endswith(": 20 of 'layers.*.conv.weight'.\n")


def test_the_blocks_of_a_conv1d_run_along_its_first_axis(run):
    save_file({"h.0.mlp.c_fc.weight": WEIGHTS[DOWN]}, "in/model.safetensors")
    write_json(pathlib.Path("in/config.json"), {"model_type": "gpt2"})
    run("convert in out.safetensors --weights q4_0")
    expected = jq.dequantize(jq.quantize(WEIGHTS[DOWN].T, "q4_0")).T
    assert_same_bits(jq.dequantize(jq.load("out.safetensors")["h.0.mlp.c_fc.weight"]), expected)
    with pytest.raises(SystemExit, match="only plain linear layers"):
        run("convert in out --weights int8")


def test_the_axes_of_a_saved_tree_are_not_guessed(run):
    jq.save("tree", {"dense": {"kernel": WEIGHTS[DOWN], "weight": WEIGHTS[DOWN]}})
    with pytest.raises(SystemExit, match="does not say which of their axes are inputs"):
        run("convert tree out.safetensors --weights int8")


def test_of_a_gguf_model_experts_are_quantized_and_what_llama_cpp_reads_as_floats_is_not(run):
    x = np.float32(WEIGHTS[DOWN])
    tensors = {"blk.0.ssm_conv1d.weight": x, "blk.0.ffn_up_exps.weight": x.reshape(2, 16, 256)}
    jq.save_checkpoint("a.gguf", tensors, format="gguf", metadata={"general.architecture": "jamba"})
    run("convert a.gguf b.safetensors --weights int8")
    out = jq.load("b.safetensors")
    assert_same_bits(out["blk.0.ssm_conv1d.weight"], x)
    assert out["blk.0.ffn_up_exps.weight"].scale.shape == (2, 16, 1)


@pytest.mark.parametrize("out", ["out", "out.gguf"])
def test_activations_in_a_saved_file_are_not_dropped(out, run):
    jq.save("tree", {DOWN: with_activations(jq.quantize(WEIGHTS[DOWN], "q8_0"), "int4")})
    with pytest.raises(SystemExit, match="has activations='int4'"):
        run(f"convert tree {out}")
    run("convert tree again.safetensors")
    assert jq.load("again.safetensors")[DOWN]._input.activations == "int4"


def test_an_adapter_does_not_lose_its_alpha(run):
    base = {"w": jq.quantize(WEIGHTS[DOWN], "q8_0")}
    jq.save("tree", jq.add_adapters(base, 2, jax.random.key(0), alpha=8))
    assert run("inspect tree")
    with pytest.raises(SystemExit, match="has settings at 'w'"):
        run("convert tree out.safetensors")


def test_tqdm_disable_hides_the_bar(run, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    run("convert in out")
    assert not run.errors


def test_the_shared_embedding_of_t5_keeps_its_floats(run):
    save_file({"shared.weight": WEIGHTS[KEYS], KEYS: WEIGHTS[KEYS]}, "in/model.safetensors")
    run("convert in out --weights int8 --quiet")
    assert_same_bits(jq.load_checkpoint("out")["shared.weight"], WEIGHTS[KEYS])


def test_a_folder_without_a_config_is_announced(run, capsys):
    os.remove("in/config.json")
    main(["convert", "in", "out", "--quiet"])
    assert "IN has no config" in capsys.readouterr().err
