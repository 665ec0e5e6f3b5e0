"""Finding a checkpoint's files, on disk and on the Hub, and reading configs as people save them."""

import json
import os
import tracemalloc

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from safetensors_samples import RECORDED, UP, expected, recorded, write

import jaxquant as jq

TENSORS, CONFIG = recorded("gptq_4bit_sym")
SETTINGS = CONFIG["quantization_config"]
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = "model.safetensors.index.json"
ONES = {"x": np.ones(3, "f4")}


def assert_is_recorded(checkpoint, folder="gptq_4bit_sym"):
    assert_same_bits(jq.dequantize(checkpoint[f"{UP}.weight"]), expected(folder)[f"{UP}.weight"])


def write_shards(folder):
    """The parts of one weight lie in both."""
    places = {name: SHARDS[i % 2] for i, name in enumerate(TENSORS)}
    for shard in SHARDS:
        write(folder, {n: x for n, x in TENSORS.items() if places[n] == shard}, CONFIG, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def test_a_checkpoint_is_a_mapping_that_reads_on_demand(tmp_path, monkeypatch):
    write(tmp_path, {"big": np.ones((1024, 1024), "f4"), **ONES})
    monkeypatch.chdir(tmp_path)
    tracemalloc.start()
    checkpoint = jq.load_checkpoint("model.safetensors")
    monkeypatch.chdir(RECORDED)
    assert ("big" in checkpoint, len(checkpoint), checkpoint.get("y")) == (True, 2, None)
    assert repr(checkpoint) == "Checkpoint(2 tensors, 0 quantized, 4,194,316 bytes)"
    assert isinstance(checkpoint["x"], jax.Array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 21
    assert jax.jit(lambda: checkpoint["x"].sum())() == 3


def test_a_file_that_changes_spoils_no_tensor_and_gives_no_more(tmp_path):
    checkpoint = jq.load_checkpoint(write(tmp_path, ONES))
    before = checkpoint["x"]
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert before.tolist() == [1, 1, 1]
    with pytest.raises(OSError, match="has changed since"):
        checkpoint["x"]


def test_shards_are_found_with_and_without_their_index(tmp_path):
    write_shards(tmp_path)
    write(tmp_path, ONES, file="consolidated.safetensors")
    assert_is_recorded(jq.load_checkpoint(tmp_path))
    assert_is_recorded(jq.load_checkpoint(tmp_path / INDEX))
    for name in INDEX, "consolidated.safetensors":
        (tmp_path / name).unlink()
    (tmp_path / f"._{SHARDS[0]}").write_bytes(b"")
    assert_is_recorded(jq.load_checkpoint(tmp_path))


@pytest.mark.parametrize("lost", [[SHARDS[1]], [SHARDS[1], INDEX], [SHARDS[0], INDEX]])
def test_a_missing_shard_is_named(lost, tmp_path):
    write_shards(tmp_path)
    for name in lost:
        (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks '{lost[0]}'"):
        jq.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("places", "error", "message"),
    [
        ({"lost": SHARDS[0]}, ValueError, "lacks 'lost', which its index names"),
        ({"x": "../model.safetensors"}, FileNotFoundError, "lacks '../model.safetensors'"),
        ({"x": 1}, ValueError, "no `weight_map`"),
    ],
)
def test_a_wrong_index_is_refused(places, error, message, tmp_path):
    folder = write_shards(write(tmp_path, ONES) / "inner")
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(error, match=message):
        jq.load_checkpoint(folder)


def test_file_chooses_among_checkpoints(tmp_path):
    write(tmp_path, ONES, file="a.safetensors")
    write(tmp_path, ONES, file="b.safetensors")
    write(tmp_path / "gptq", TENSORS, CONFIG)
    with pytest.raises(ValueError, match=r"`file=`: 'a.safetensors', 'b.safetensors'"):
        jq.load_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no file 'c.safetensors'.*'a.safetensors'"):
        jq.load_checkpoint(tmp_path, file="c.safetensors")
    assert list(jq.load_checkpoint(tmp_path, file="b.safetensors")) == ["x"]
    assert_is_recorded(jq.load_checkpoint(tmp_path, file="gptq/model.safetensors"))


def test_what_is_no_checkpoint_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(FileNotFoundError, match=r"'pytorch_model.bin' can run code"):
        jq.load_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=r"'pytorch_model.bin' is no .safetensors"):
        jq.load_checkpoint(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        jq.load_checkpoint("models/slip.gguf")
    with pytest.raises(ValueError, match="`revision` is for Hub names"):
        jq.load_checkpoint(tmp_path, revision="main")
    with pytest.raises(ValueError, match="`names` must be one of 'transformers'"):
        jq.load_checkpoint(tmp_path, names="torch")


def with_header(**record):
    header = json.dumps({"x": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4], **record}})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_header()[:-1], "is truncated"),
        (with_header(shape=[1 << 50], data_offsets=[0, 1 << 50]), "is truncated"),
        (with_header(shape=[1 << 50]), "no safetensors file"),
        (b"\xff" * 16, "no safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (with_header(dtype="F4", shape=[8]), "'x' .* has the type F4"),
        (with_header(dtype="F7"), "needs a newer safetensors"),
    ],
    ids=["cut", "huge", "huge shape", "huge header", "pointer", "type", "unknown type"],
)
def test_a_damaged_file_is_refused_when_it_is_opened(content, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(tmp_path)


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "files",
    [
        {"config": {"quantization_config": dict(reversed(SETTINGS.items()))}},
        {"config": {"text_config": CONFIG}},
        {"config": CONFIG, "quantize_config": SETTINGS},
        {"config": {}, "quantize_config": without(SETTINGS, "quant_method")},
        {"quantize_config": {"bits": 4, "group_size": 128}},
        {"config": {"quantization_config": without(SETTINGS, "bits")}, "quantize_config": SETTINGS},
    ],
)
def test_a_config_as_people_save_it_gives_the_same(files, encoding, tmp_path):
    for name, content in files.items():
        text = json.dumps(content, indent=1)
        (tmp_path / f"{name}.json").write_text(text, encoding, newline="\r\n")
    assert_is_recorded(jq.load_checkpoint(write(tmp_path, TENSORS)))


def test_autoawqs_first_settings_are_understood(tmp_path):
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(settings))
    assert_is_recorded(jq.load_checkpoint(write(tmp_path, recorded("awq_gemm")[0])), "awq_gemm")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config", '{"a": 1,}', "'config.json' .* is not JSON: .* line 1"),
        ("quantize_config", '{"format": "gptq_v2"}', "quantize_config.json says 'gptq_v2'"),
        ("config", json.dumps({"quantization_config": SETTINGS | {"group_size": 10**30}}), "2.31"),
        ("config", "[]", "must hold a JSON object"),
        ("config", '{"quantization_config": "gptq"}', "must be an object"),
        (
            "quantize_config",
            '{"checkpoint_format": "gptq_v2"}',
            "quantize_config.json says 'gptq_v2'",
        ),
    ],
)
def test_a_config_that_cannot_be_used_names_the_cause(name, text, message, tmp_path):
    (write(tmp_path, TENSORS, CONFIG) / f"{name}.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(tmp_path)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """The real client, cut off from the network, with an empty cache."""
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return hub


def test_only_what_is_needed_is_downloaded(offline_hub, tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "repository")
    write_shards(folder / "small")
    names = ["README.md", "pytorch_model.bin", "other.safetensors", "modeling.py"]
    names += [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")]
    downloads = set()

    def download(repository, name, revision):
        assert (repository, revision) == ("owner/model", "commit of v2")
        downloads.add(name)
        return folder / name

    monkeypatch.setattr(
        offline_hub, "resolve_revision", lambda _, revision: f"commit of {revision}"
    )
    monkeypatch.setattr(offline_hub, "list_repo_files", lambda _, revision: names)
    monkeypatch.setattr(offline_hub, "hf_hub_download", download)
    for file, start in (None, ""), (f"small/{INDEX}", "small/"):
        downloads.clear()
        assert_is_recorded(jq.load_checkpoint("owner/model", file=file, revision="v2"))
        assert downloads == {start + name for name in ("config.json", INDEX, *SHARDS)}


@pytest.mark.usefixtures("offline_hub")
def test_without_a_connection_the_cache_serves(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"'owner/model', which is not on disk"):
        jq.load_checkpoint("owner/model")
    cache, commit = tmp_path / "models--owner--model", "a" * 40
    for name in "refs", "snapshots":
        os.makedirs(cache / name)
    (cache / "refs/main").write_text(commit)
    write_shards(cache / "snapshots" / commit)
    assert_is_recorded(jq.load_checkpoint("owner/model"))
