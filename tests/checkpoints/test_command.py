"""The `jaxquant` command."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from gguf_models import CONFIG, TOKENIZER, WEIGHTS, write_json

import jaxquant as jq
from jaxquant._command.main import main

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
        return re.sub(" +", " ", capsys.readouterr().out).splitlines()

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
    lines = run("convert in out.gguf --weights Q4_K --keep *[qvoep]_proj.*")
    assert lines[0] == f"1 tensor, {KEYS!r}, is q5_0, as its rows are no multiple of 256."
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


def test_convert_changes_containers_and_no_value(run, tmp_path):
    run("convert in folder --weights int4 --block-size 128 --quiet")
    assert (tmp_path / "folder/tokenizer.json").exists()
    run("convert folder a.gguf")
    run("convert a.gguf b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    run("convert b.gguf c.safetensors")
    run("convert c.safetensors d.gguf")
    q = jq.quantize(WEIGHTS[DOWN], jq.Scheme("int4", block_size=128, scale_dtype="bfloat16"))
    last = jq.load_checkpoint("d.gguf")["blk.0.ffn_down.weight"]
    assert_same_bits(jq.dequantize(last), jq.dequantize(q, "float32"))
    with pytest.raises(SystemExit, match="needs a float model"):
        run("convert a.gguf e.gguf --weights q4_0")
    with pytest.raises(SystemExit, match="needs the config"):
        run("convert a.gguf other")


def test_convert_gives_a_folder_its_own_form_of_nvfp4(run):
    run("convert in out --weights nvfp4 --keep *.self_attn.*")
    assert jq.load_checkpoint("out")[DOWN].scheme.divide_by_tensor_scale


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect missing.gguf", "no file or folder"),
        ("inspect out.gguf", "cannot be read as GGUF"),
        ("convert in out.gguf --weights nf4", "GGUF has no nf4"),
        ("convert in out.gguf --weights q4_0 --block-size 64", "fixed blocks"),
        ("convert in out.gguf --keep x", "need --weights"),
        ("convert in out.gguf --weights q4_0 --keep x", "'x' matches no tensor"),
        ("convert in out.onnx", "OUT must be"),
        ("convert in nowhere/out.gguf", "folder does not exist"),
        ("convert in in --weights int8", "would replace IN"),
        ("convert in in/model.safetensors --weights int8", "would replace IN"),
        ("convert in out --weights int4 --block-size 0", "at least 1"),
        ("convert in out --weights int4 --block-size 100", "no float matrix that int4 fits"),
        ("convert in out.gguf --weights q8_0", "'model.embed_tokens.weight' holds NaN"),
        ("convert in out --weights int8 --embeddings int8", "holds NaN"),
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
    ],
)
def test_no_file_of_in_is_replaced_however_it_is_named(line, run, tmp_path):
    for name in "one/a", "two/a-00001-of-00002", "two/a-00002-of-00002":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        jq.save_checkpoint(f"{name}.gguf", {name: WEIGHTS[DOWN]}, format="gguf")
    (tmp_path / "link.gguf").symlink_to("one/a.gguf")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/model.safetensors").symlink_to("../in/model.safetensors")
    places = dict.fromkeys(WEIGHTS, "model.safetensors")
    write_json(tmp_path / "in/model.safetensors.index.json", {"weight_map": places})
    with pytest.raises(SystemExit, match="would replace IN"):
        run(f"convert {line} --weights q8_0")


def test_a_link_in_out_is_not_written_through(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "other").write_text("old")
    (tmp_path / "out/tokenizer.json").symlink_to("../other")
    run("convert in out --quiet")
    assert (tmp_path / "other").read_text() == "old"
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (
        tmp_path / "in/tokenizer.json"
    ).read_bytes()


def test_the_shared_embedding_of_t5_keeps_its_floats(run):
    save_file({"shared.weight": WEIGHTS[KEYS], KEYS: WEIGHTS[KEYS]}, "in/model.safetensors")
    run("convert in out --weights int8 --quiet")
    assert_same_bits(jq.load_checkpoint("out")["shared.weight"], WEIGHTS[KEYS])


def test_a_folder_without_a_config_is_announced(run, capsys):
    os.remove("in/config.json")
    main(["convert", "in", "out", "--quiet"])
    assert "IN has no config" in capsys.readouterr().err
