"""Arrays of any dtype as tensors of the types that every safetensors reader knows."""

from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np

Node = dict[str, Any]

_NATIVE = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


class TensorWriter:
    """Collects the tensors of a file, and gives the node that describes each."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def add(self, name: str, array: Any) -> Node:
        tensor = _as_tensor(np.asarray(array))
        unique, count = name, 1
        # Two paths can read alike, as those of {"a/b": x} and {"a": {"b": x}} do.
        while unique in self.tensors or unique == "__metadata__":
            count += 1
            unique = f"{name}#{count}"
        self.tensors[unique] = tensor
        return {"tensor": unique, "dtype": array.dtype.name, "shape": list(array.shape)}


class TensorReader:
    """Reads the tensors that nodes name, and checks that they are as described."""

    def __init__(self, names: list[str], get: Callable[[str], np.ndarray]) -> None:
        self.unread = set(names)
        self._get = get

    def read(self, node: Node) -> np.ndarray:
        name, dtype, shape = node["tensor"], _dtype_named(node["dtype"]), tuple(node["shape"])
        if name not in self.unread:
            raise ValueError(f"The tensor {name!r} is missing, or is named twice.")
        self.unread.remove(name)
        tensor = self._get(name)
        expected = _stored_dtype(dtype), (*shape, 2) if dtype.kind == "c" else shape
        if (tensor.dtype, tensor.shape) != expected:
            raise ValueError(
                f"The tensor {name!r} holds {tensor.dtype} in the shape {tensor.shape}, but is "
                f"described as {dtype} in the shape {shape}."
            )
        if (bits := _bits(dtype)) < 8 and (tensor.view(np.uint8) >> bits).any():
            raise ValueError(f"The tensor {name!r} holds a byte that is no {dtype}.")
        return tensor.view(dtype).reshape(shape)


def on_device(array: np.ndarray) -> jax.Array | np.ndarray:
    """A JAX array, unless JAX would narrow the data."""
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array


def _as_tensor(array: np.ndarray) -> np.ndarray:
    dtype = _dtype_named(array.dtype.name)
    # safetensors reads the memory as it lies, whatever the strides say.
    array = np.asarray(array, dtype, order="C")
    if dtype.kind == "c":
        return array[..., None].view(_stored_dtype(dtype))
    if dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0)
    tensor = array.view(_stored_dtype(dtype))
    return np.asarray(tensor & ((1 << _bits(dtype)) - 1)) if _bits(dtype) < 8 else tensor


def _dtype_named(name: str) -> np.dtype:
    if name in _NATIVE or name in _COMPLEX_PARTS:
        return np.dtype(name)
    if name.startswith(("float", "int", "uint")) and hasattr(ml_dtypes, name):
        return np.dtype(getattr(ml_dtypes, name))
    raise TypeError(
        f"A file holds bools, integers, floats, complex64 and complex128, but not {name}."
    )


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.name in _NATIVE else np.dtype(_COMPLEX_PARTS.get(dtype.name, "uint8"))


def _bits(dtype: np.dtype) -> int:
    if dtype.name in _NATIVE or dtype.name in _COMPLEX_PARTS:
        return 1 if dtype.kind == "b" else 8 * dtype.itemsize
    return (ml_dtypes.iinfo(dtype) if "int" in dtype.name else ml_dtypes.finfo(dtype)).bits
