"""Writes the safetensors format to an open file.

The package's own writers take a name, beside which a killed process leaves a hidden draft, or
build a copy of the whole file in memory.
"""

import json
from typing import Any, BinaryIO

import numpy as np

# In the order in which safetensors lays them out: widest first, so that every tensor is aligned.
TENSOR_DTYPES = {
    **{"uint64": "U64", "int64": "I64", "float64": "F64"},
    **{"float32": "F32", "uint32": "U32", "int32": "I32"},
    **{"bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16"},
    **{"int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_LONGEST_HEADER = 100_000_000  # safetensors reads no longer one.


def write_safetensors(
    file: BinaryIO, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    """Writes the header's length in 8 bytes, the header in JSON, and the tensors end to end."""
    dtypes = list(TENSOR_DTYPES)
    names = sorted(tensors, key=lambda name: (dtypes.index(tensors[name].dtype.name), name))
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        entries[name] = {
            "dtype": TENSOR_DTYPES[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _LONGEST_HEADER:
        raise ValueError(
            f"The names, numbers and strings of `tree` take {len(header):,} bytes, but a "
            f"safetensors file holds {_LONGEST_HEADER:,}. Store long ones as arrays."
        )
    file.write(len(header).to_bytes(8, "little") + header)
    for name in names:
        file.write(bytes_of(tensors[name]))


def bytes_of(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data
