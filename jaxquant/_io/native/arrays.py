"""Arrays of any dtype as tensors of the types that every safetensors reader knows."""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxquant._arguments.ties import identity
from jaxquant._io.native.stream import TENSOR_DTYPES, bytes_of

Node = dict[str, Any]

_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


class TensorWriter:
    """Collects the tensors of a file, each once, and gives the node that describes each."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        # Each entry holds its array, whose identity would otherwise pass to another.
        self._added: dict[Hashable, tuple[Any, Node]] = {}

    def add(self, name: str, array: Any) -> Node:
        if (key := identity(array)) not in self._added:
            self._added[key] = array, self._add_new(name, host_bits(array))
        return self._added[key][1]

    def _add_new(self, name: str, array: np.ndarray) -> Node:
        unique, count = name, 1
        # Two paths can read alike, as those of {"a/b": x} and {"a": {"b": x}} do.
        while unique in self.tensors or unique == "__metadata__":
            count += 1
            unique = f"{name}#{count}"
        self.tensors[unique] = tensor = _as_tensor(array)
        return {
            "tensor": unique,
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "crc32": zlib.crc32(bytes_of(tensor)),
        }


class TensorReader:
    """Reads the tensors that nodes name, and checks that they are as described."""

    def __init__(self, names: list[str], get: Callable[[str], np.ndarray]) -> None:
        self.unread = set(names)
        self._names = frozenset(names)
        self._get = get
        self._placed: dict[tuple[str, np.dtype], jax.Array | np.ndarray] = {}

    def read(self, node: Node) -> np.ndarray:
        name, dtype, shape = node["tensor"], dtype_named(node["dtype"]), tuple(node["shape"])
        if name not in self._names:
            raise ValueError(f"The tensor {name!r} is missing.")
        self.unread.discard(name)
        tensor = self._get(name)
        # Version 1 has no checksums.
        if "crc32" in node and node["crc32"] != zlib.crc32(bytes_of(tensor)):
            raise ValueError(f"The tensor {name!r} does not match its checksum.")
        expected = _stored_dtype(dtype), (*shape, 2) if dtype.kind == "c" else shape
        if (tensor.dtype, tensor.shape) != expected:
            raise ValueError(
                f"The tensor {name!r} holds {tensor.dtype} in the shape {tensor.shape}, but is "
                f"described as {dtype} in the shape {shape}."
            )
        if (bits := _bits(dtype)) < 8 and (tensor.view(np.uint8) >> bits).any():
            raise ValueError(f"The tensor {name!r} holds a byte that is no {dtype}.")
        return tensor.view(dtype).reshape(shape)

    def shared_on_device(self, node: Node, array: np.ndarray) -> jax.Array | np.ndarray:
        """`on_device` of what `read` gave for `node`, once for each tensor."""
        if (key := (node["tensor"], array.dtype)) not in self._placed:
            self._placed[key] = on_device(array)
        return self._placed[key]


def on_device(array: np.ndarray) -> jax.Array | np.ndarray:
    """A JAX array, unless JAX would narrow it."""
    is_too_wide = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    return array if is_too_wide else jax.device_put(array)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def host_bits(array: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def _as_tensor(array: np.ndarray) -> np.ndarray:
    dtype = dtype_named(array.dtype.name)
    array = np.asarray(array, dtype, order="C")
    if dtype.kind == "c":
        return array[..., None].view(_stored_dtype(dtype))
    if dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0)
    tensor = array.view(_stored_dtype(dtype))
    return np.asarray(tensor & ((1 << _bits(dtype)) - 1)) if _bits(dtype) < 8 else tensor


def dtype_named(name: str) -> np.dtype:
    if name in TENSOR_DTYPES or name in _COMPLEX_PARTS:
        return np.dtype(name)
    if name.startswith(("float", "int", "uint")) and hasattr(ml_dtypes, name):
        return np.dtype(getattr(ml_dtypes, name))
    raise TypeError(
        f"A file holds bools, integers, floats, complex64 and complex128, but not {name}."
    )


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.name in TENSOR_DTYPES:
        return dtype
    return np.dtype(_COMPLEX_PARTS.get(dtype.name, "uint8"))


def _bits(dtype: np.dtype) -> int:
    if dtype.name in TENSOR_DTYPES or dtype.name in _COMPLEX_PARTS:
        return 1 if dtype.kind == "b" else 8 * dtype.itemsize
    return (ml_dtypes.iinfo(dtype) if "int" in dtype.name else ml_dtypes.finfo(dtype)).bits
