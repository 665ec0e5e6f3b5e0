"""What the second release exported into be8ddaf/exports, when it ran this file.

The point of the fixtures is that old code wrote them. Never make them again with a later release.
"""

from pathlib import Path

import numpy as np

import jaxquant as jq

EXPORTS = Path(__file__).with_name("be8ddaf") / "exports"
CODES = (np.arange(64).reshape(2, 32) % 15 - 7).astype(np.int8)
ONE = np.ones(1, np.float32)
ROTATIONS = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


def samples():
    """The tensors and the metadata of each. Readers refuse the like from other tools."""
    q = jq.QArray.from_codes(CODES, "q4_0", np.float16([[0.5], [2]]))
    beside = {"up.lora_A": ONE, "up.weight_mask": CODES > 0, "table.weight": CODES.view(np.uint8)}
    return {
        "beside": ({"up.weight": q, **beside}, {"model_type": "llama"}),
        "rotated": ({"up.weight": q}, {"quantization_config": {"transform_config": ROTATIONS}}),
        "own.gguf": ({"blk.0.up.weight": q, "blk.0.up.scale": ONE}, {"my.hadamard.size": 32}),
    }


if __name__ == "__main__":
    EXPORTS.mkdir()
    for name, (tensors, metadata) in samples().items():
        format = "gguf" if name.endswith(".gguf") else "compressed-tensors"
        jq.save_checkpoint(EXPORTS / name, tensors, format=format, metadata=metadata)
