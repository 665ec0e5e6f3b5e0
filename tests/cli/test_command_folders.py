"""What `jaxquant convert` does to the files that were there, and which ones it copies."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

import jaxquant as jq
from jaxquant._cli.main import main
from jaxquant._io.native import replace

save_file = pytest.importorskip("safetensors.numpy").save_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and signals")


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def model(folder, value, files):
    write(folder, {"config.json": json.dumps({"model_type": "demo"})} | files)
    save_file({"up.weight": np.full((2, 2), value, "f")}, f"{folder}/model.safetensors")


def contents(folder="."):
    """Of every file, and None for every folder."""
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def convert(*arguments):
    main(["convert", *arguments, "--quiet"])


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model("in", 1, {"tokenizer.json": "new", "1_Pooling/config.json": "{}"})
    model("out", 2, {"tokenizer.json": "old", "vocab.txt": "old", "2_Dense/config.json": "{}"})


@pytest.fixture(params=["exchanged", "moved one by one"])
def either_way(request, monkeypatch):
    if request.param != "exchanged":
        monkeypatch.setattr(replace, "_exchanged", lambda *_: False)


def assert_refused(message, *arguments):
    before = contents()
    with pytest.raises(SystemExit, match=message):
        convert(*arguments)
    assert contents() == before


def test_an_existing_folder_needs_force_and_is_then_replaced_whole(either_way):
    assert_refused("Pass --force", "in", "out")
    os.chmod("out", 0o750)
    os.chmod("out/model.safetensors", 0o600)
    convert("in", "out", "--force")
    assert contents("out").keys() == contents("in").keys()
    assert jq.load_checkpoint("out")["up.weight"][0, 0] == 1
    assert sorted(os.listdir()) == ["in", "out"]
    modes = [stat.S_IMODE(os.stat(path).st_mode) for path in ("out", "out/model.safetensors")]
    assert modes == [0o750, 0o600]


def test_companions_are_copied_and_other_forms_of_the_weights_are_not(capsys):
    companions = ["LICENSE", "modeling.py", "modules.json", "2_Dense/model.safetensors"]
    companions += ["sparse_linear.pt", "adapter.eng.safetensors", "vocoder/model.safetensors"]
    companions += ["value_head.safetensors", "voices/anna.safetensors"]
    others = ["checkpoint-5/model.safetensors", "model.gguf", "onnx/model.onnx", "onnx/vocab.txt"]
    others += ["pytorch_model.bin", "consolidated.safetensors", ".git/HEAD"]
    write("in", {name: name for name in companions + others})
    write("in", {"vocoder/config.json": '{"model_type": "hifigan"}'})
    shutil.copy("in/config.json", "in/checkpoint-5")
    Path("in/linked.txt").symlink_to("../out/vocab.txt")
    Path("in/loop").symlink_to("..")
    main(["convert", "in", "new"])
    new = contents("new")
    assert all(new[name] == name.encode() for name in companions)
    assert not new.keys() & {*others, "loop"}
    assert (new["linked.txt"], Path("new/linked.txt").is_symlink()) == (b"old", False)
    listed = (
        "'checkpoint-5', 'consolidated.safetensors', 'model.gguf', 'onnx', 'pytorch_model.bin'."
    )
    assert f"not copied: {listed}" in capsys.readouterr().out


def test_the_checkpoints_that_were_not_chosen_are_not_copied():
    os.rename("in/model.safetensors", "in/large.safetensors")
    shutil.copy("in/large.safetensors", "in/small.safetensors")
    convert("in", "new", "--file", "small.safetensors")
    assert [name for name in contents("new") if "safetensors" in name] == ["model.safetensors"]


def test_a_folder_within_in_is_not_copied_into_itself():
    convert("in", "in/small")
    first = contents("in/small")
    convert("in", "in/small", "--force")
    assert contents("in/small") == first


def test_links_in_out_are_not_followed(either_way):
    write("other", {"file": "other"})
    os.remove("out/tokenizer.json")
    Path("out/tokenizer.json").symlink_to("../other/file")
    Path("out/folder").symlink_to("../other")
    convert("in", "out", "--force")
    assert contents("other") == {"file": b"other"}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("", "OUT is empty"),
        ("project", "no checkpoint"),
        ("clone", "Git repository"),
        ("cache", "is a link"),
        ("in/2_Dense", "would replace IN"),
        ("link", "would replace IN"),
        ("out/vocab.txt", "needs a folder"),
    ],
)
def test_what_not_even_force_replaces(out, message):
    write("project", {"config.json": "{}", "main.py": ""})
    model("clone", 3, {".git/HEAD": ""})
    model("in/2_Dense", 3, {})
    write("cache", {"config.json": "{}"})
    Path("cache/model.safetensors").symlink_to("../out/model.safetensors")
    Path("link").symlink_to("in")
    assert_refused(message, "in", out, "--force")


def test_nor_the_working_folder_nor_one_that_holds_in(monkeypatch):
    model("out/floats", 3, {})
    assert_refused("would replace IN", "out/floats", "out", "--force")
    source = os.path.abspath("in")
    monkeypatch.chdir("out/2_Dense")
    for out in ".", "..":
        assert_refused("working folder", source, out, "--force")


def test_no_file_beside_in_may_take_its_place():
    os.rename("in/model.safetensors", "in/model-00001-of-00001.safetensors")
    for source in "in", "in/model-00001-of-00001.safetensors":
        assert_refused("would hide IN", source, "in/model.safetensors")
    assert_refused("would hide IN", "in", "in/small.safetensors")


def test_a_model_on_the_hub_is_not_hidden_and_brings_its_companions(monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.path.abspath("cache"))
    snapshot = f"cache/models--owner--model/snapshots/{'a' * 40}"
    write("cache/models--owner--model", {"refs/main": "a" * 40})
    shutil.copytree("in", snapshot)
    os.mkdir("owner")
    for out in "owner/model", "./owner/model/", "owner":
        assert_refused("would hide IN", "owner/model", out, "--force")
    assert_refused("would replace IN", "owner/model", snapshot, "--force")
    convert("owner/model", "new")
    assert contents("new").keys() == contents("in").keys()


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("out", ["out", "new"])
@pytest.mark.parametrize(
    ("accident", "message"),
    [
        (fill_the_disk, "No space"),
        (lambda: signal.raise_signal(signal.SIGINT), "130"),
        (lambda: signal.raise_signal(signal.SIGTERM), "143"),
    ],
)
def test_an_accident_after_the_weights_leaves_nothing_behind(out, accident, message, monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", lambda *_: accident())
    # A shell starts its background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_refused(message, "in", out, "--force")
    finally:
        signal.signal(signal.SIGINT, handler)


def test_entries_move_back_whichever_move_fails(monkeypatch):
    before, rename = contents(), os.rename
    # Two old files leave, and two new ones come.
    for failing in range(4):
        turns = itertools.count()

        def rename_or_fail(*paths, turns=turns, failing=failing):
            return fill_the_disk() if next(turns) == failing else rename(*paths)

        monkeypatch.setattr(os, "rename", rename_or_fail)
        with pytest.raises(OSError, match="No space"):
            jq.save_checkpoint("out", jq.load_checkpoint("in"), format="compressed-tensors")
        assert contents() == before


def test_a_file_that_comes_in_the_meantime_is_kept():
    with replace.replacing_in_folder(Path("out"), os.listdir("out")) as draft:
        write(draft, {"new": "new"})
        write("out", {"late": "late"})
    assert contents("out") == {"new": b"new", "late": b"late"}
