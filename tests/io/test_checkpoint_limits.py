"""A damaged or huge file is refused in one short line, before it takes the time or the memory."""

import os
import struct
import tracemalloc

import numpy as np
import pytest
from safetensors_samples import method, write

import jaxquant as jq
from jaxquant._io import text
from jaxquant._io.safetensors import overrides

ONES = {"x": np.ones(3, "f4")}
MODULE = "model.layers.0.mlp.experts.0.up_proj.and.some.more"


def refusal(path, most_bytes=1 << 22):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError) as caught:
            jq.load_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    message = str(caught.value)
    assert message.isprintable()
    assert len(message) <= 1800
    return message


@pytest.fixture(scope="module", autouse=True)
def imports(tmp_path_factory):
    """They would count toward the memory."""
    pytest.importorskip("regex")
    jq.load_checkpoint(write(tmp_path_factory.mktemp("imports"), ONES))


@pytest.mark.parametrize("depth", [65, 100_000])
def test_deep_json(depth, tmp_path):
    config = write(tmp_path, ONES) / "config.json"
    config.write_text('{"a":' * 64 + "1" + "}" * 64)
    assert jq.load_checkpoint(tmp_path)
    config.write_text('{"a":' * depth + "1" + "}" * depth)
    assert "nests more than the 64 levels" in refusal(tmp_path, 1 << 26)


def test_long_json_is_not_read(tmp_path):
    with (write(tmp_path, ONES) / "config.json").open("wb") as file:
        file.truncate(text.MOST_JSON_BYTES + 1)
    assert "has 100,000,001 bytes" in refusal(tmp_path)


def test_json_of_many_values_is_not_parsed(tmp_path):
    (write(tmp_path, ONES) / "config.json").write_text('{"a":[' + "[]," * 4_000_000 + "0]}")
    assert "more than the 8,000,000 values" in refusal(tmp_path, 1 << 25)


def test_text_from_a_file_is_cut_and_escaped(tmp_path):
    odd = "\x1b[2J\n" * 5000
    assert r"is '\x1b[2J\n" in refusal(write(tmp_path, ONES, method(odd)))
    assert r"`\x1b[2J\n" in refusal(write(tmp_path, ONES, method("gptq", **{odd: 1})))
    assert "only 1,000 characters" in refusal(write(tmp_path, {odd: ONES["x"]}, {}))


def with_pattern(folder, pattern, name):
    tensors = {f"{MODULE}.{part}": np.zeros((4, 4), "i4") for part in ("qweight", "weight_packed")}
    tensors[f"{MODULE}.weight_scale"] = ONES["x"]
    settings = {
        "gptq": {"dynamic": {pattern: {"bits": 8}}},
        "auto-round": {"extra_config": {pattern: {"bits": 8}}, "packing_format": "auto_round"},
        "compressed-tensors": {
            "config_groups": {"a": {"targets": [f"re:{pattern}"], "weights": {"num_bits": 4}}}
        },
    }
    return write(folder, tensors, method(name, **settings[name]))


@pytest.mark.parametrize("name", ["gptq", "auto-round", "compressed-tensors"])
def test_a_pattern_that_backtracks_for_ever(name, tmp_path, monkeypatch):
    monkeypatch.setattr(overrides, "MATCH_SECONDS", 0.01)
    assert "takes too long" in refusal(with_pattern(tmp_path, r"(.|\w)*\d\d\d", name))


def test_all_patterns_share_their_time(tmp_path, monkeypatch):
    monkeypatch.setattr(overrides, "ALL_SECONDS", -1)
    assert "takes too long" in refusal(with_pattern(tmp_path, ".*", "gptq"))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a" * 100_001, "is too long"),
        ("(a{999}){999}", "is too long"),
        ("(" * 20 + "a" + ")+" * 20, "is too long"),
        ("(?x)a{9 9 9}", "is no pattern"),
        ("(" * 5000 + ")" * 5000, "is no pattern"),
        ("(?R)", "is no pattern"),
    ],
    ids=range(6),
)
def test_a_pattern_that_would_fill_the_memory(pattern, message, tmp_path):
    assert message in refusal(with_pattern(tmp_path, pattern, "gptq"))


def test_real_patterns_match_as_in_re_and_the_first_wins():
    modules = ["layers.1.up", "layers.12.up", "layers.12.gate", "visual.up", "head"]
    found = {
        "layers.12.gate": r"(model\.)?layers\.(0|1|\d{2})\.gate$",
        "layers.1.up": r"^layers\.1\.up$",
        "layers.12.up": r"^(?:(?!visual).)+\.up$",
    }
    assert overrides.first_matches(found.values(), modules, "") == found


def test_a_pattern_for_each_module_is_not_compiled(monkeypatch):
    monkeypatch.delattr(overrides, "_compiled")
    found = {f"experts.{i}.up": rf"^experts\.{i}\.up$" for i in range(1000)}
    assert overrides.first_matches(found.values(), found, "") == found


def key(kind):
    return struct.pack("<QQQsI", 0, 1, 1, b"k", kind)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (struct.pack("<QQ", 100_001, 0), "100,001 tensors, but may have only 100,000"),
        (struct.pack("<QQ", 0, 100_001), "100,001 keys"),
        (struct.pack("<QQQ", 0, 1, 1 << 24), "bytes of a name, but may have only 65,535"),
        (key(8) + struct.pack("<Q", 10**8), "may have only 100,000,000"),
        (key(9) + struct.pack("<IQ", 6, 25_000_000), "may have only 100,000,000"),
        (key(9) + struct.pack("<IQ", 8, 4_000_001), "over 4,000,000 strings"),
        (key(9) + struct.pack("<IQ", 9, 4_000_001), "over 4,000,000 strings"),
    ],
    ids=["tensors", "keys", "name", "string", "numbers", "strings", "arrays"],
)
def test_a_damaged_length_in_a_large_gguf(start, message, tmp_path):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + start)
        file.truncate(1 << 27)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_file_of_the_same_size_and_time_is_another(suffix, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path in paths:
        if suffix == "gguf":
            jq.save_checkpoint(path, ONES, format="gguf")
        else:
            write(tmp_path, ONES, file=path.name)
        os.utime(path, (1, 1))
    checkpoint = jq.load_checkpoint(paths[0])
    assert checkpoint["x"].tolist() == [1, 1, 1]
    paths[1].replace(paths[0])
    with pytest.raises(OSError, match="has changed since"):
        checkpoint["x"]
