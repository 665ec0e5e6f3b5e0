"""Mixtures such as Q4_K_M, beside llama-quantize, which must be on the PATH."""

import shutil
import subprocess
import warnings

import numpy as np
import pytest
from gguf_models import CONFIG, WEIGHTS

import jaxquant as jq
from jaxquant._io.convert.mixtures import MIXTURES

if not shutil.which("llama-quantize"):
    pytest.skip("llama.cpp's llama-quantize is not on the PATH", allow_module_level=True)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_each_tensor_gets_llama_quantize_s_type(mixture, is_tied, tmp_path):
    # The rows of the MLP's last matrix are too short for K-quants when the head is tied.
    hidden = 96 if is_tied else 256
    lengths = {8: 8, 16: 128, 32: 256, 256: hidden}
    tensors = {
        name.replace(".0.", f".{layer}."): np.ones([lengths[n] for n in w.shape], np.float32)
        for name, w in WEIGHTS.items()
        for layer in range(16)
        if not (is_tied and name == "lm_head.weight")
    }
    sizes = {"hidden_size": 256, "intermediate_size": hidden, "num_hidden_layers": 16}
    floats, theirs = tmp_path / "floats.gguf", tmp_path / "theirs.gguf"
    config = CONFIG | sizes | {"tokenizer": None}
    jq.save_checkpoint(floats, tensors, format="gguf", metadata=config)
    subprocess.run(["llama-quantize", floats, theirs, mixture], check=True, capture_output=True)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        ours = jq.convert_checkpoint(floats, tmp_path / "ours.gguf", weights=mixture)
    listed = [
        sorted(c.summary(tensors=True).splitlines()) for c in (ours, jq.load_checkpoint(theirs))
    ]
    assert listed[0] == listed[1]
