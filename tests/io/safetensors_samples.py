"""The recorded checkpoints, and ways to make others from them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("safetensors")
from safetensors import deserialize
from safetensors.numpy import save_file

RECORDED = Path(__file__).parents[1] / "data/checkpoints"
UP = "model.layers.0.mlp.up_proj"
_DTYPES = {
    **{"F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn},
    **{"I64": "i8", "I32": "i4", "U32": "u4", "I8": "i1", "U8": "u1"},
}


def read_file(path):
    return {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in sorted(deserialize(path.read_bytes()))
    }


def recorded(name):
    """The tensors and the config."""
    folder = RECORDED / name
    return read_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def expected(name):
    return read_file(RECORDED / name / "expected.safetensors")


def write(folder, tensors, config=None, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, folder / file)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def words(codes, bits):
    """Each row as a little-endian stream in int32, by way of single bits."""
    stream = np.unpackbits(codes.astype("u1")[..., None], -1, bits, bitorder="little")
    stream = stream.reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, -1, bitorder="little")).view("i4")
