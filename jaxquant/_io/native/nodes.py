"""A pytree as JSON nodes that name its tensors, and back."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import from_torch
from jaxquant._arguments.paths import Keys, check_depth, children, is_stored_leaf, path_of, unboxed
from jaxquant._arguments.ties import once_per_array
from jaxquant._io.native.arrays import Node, TensorReader, TensorWriter, is_key, on_device
from jaxquant._io.native.callables import arrays_to_store
from jaxquant._io.native.qarrays import read_qarray, write_qarray
from jaxquant._io.native.settings import base_checksum, decoded, encoded, has_settings, settings_of
from jaxquant._types.adapter import Adapted
from jaxquant._types.params import QParams
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray


@dataclasses.dataclass(frozen=True)
class Omitted:
    """Stands where a function was saved."""

    arrays: list[Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Those of a node. They stand among its children, with this class as their key."""

    fields: dict[str, Any]
    base: int | None  # The checksum of an adapter's base.


def write_tree(root: Any, tensors: TensorWriter) -> Any:
    # An optimizer's state has each base again.
    checksum = once_per_array(base_checksum)

    def write(tree: Any, keys: Keys) -> Any:
        check_depth(keys)
        tree = unboxed(tree)
        if is_stored_leaf(tree):
            try:
                return _write_leaf(from_torch(tree), tensors, path_of(keys) or "array")
            except (TypeError, ValueError) as error:
                if keys:
                    error.add_note(f"This is about the leaf at {path_of(keys)!r}.")
                raise
        if tree is None:
            return None
        # JAX would sort a dict.
        items = tree.items() if type(tree) is dict else children(tree)
        nodes = [(key, write(child, (*keys, key))) for key, child in items]
        if type(tree) in (list, tuple):
            return {"type": type(tree).__name__, "items": [node for _, node in nodes]}
        node: Node = {
            "type": "qparams" if type(tree) is QParams else "dict",
            "items": [[_write_key(key, keys), node] for key, node in nodes],
        }
        if has_settings(tree):
            node["settings"] = {name: encoded(x) for name, x in settings_of(tree).items()}
        if isinstance(tree, Adapted):
            node["base"] = checksum(tree.base)
        return node

    return write(root, ())


def _write_key(key: Any, parent: Keys) -> Any:
    if type(key) is tuple:
        return {"type": "tuple", "items": [_write_key(part, parent) for part in key]}
    if isinstance(key, np.integer):
        return int(key)
    if isinstance(key, float):
        return {"type": "float", "value": repr(float(key))}
    if key is None or isinstance(key, str | int):
        return key
    raise TypeError(
        f"The keys of `tree` must be strings, numbers, None or tuples of them, but one under "
        f"{path_of(parent)!r} is {key!r}."
    )


def _write_leaf(leaf: Any, tensors: TensorWriter, name: str) -> Any:
    if isinstance(leaf, QArray):
        return {"type": "qarray", **write_qarray(name, leaf, tensors)}
    if isinstance(leaf, PartlyQuantized):
        parts = {
            key: None if x is None else _write_leaf(x, tensors, f"{name}.{key}")
            for key, x in vars(leaf).items()
        }
        return {"type": "partly_quantized", **parts}
    if is_key(leaf):
        return {"type": "key", "impl": str(jax.random.key_impl(leaf)), **tensors.add(name, leaf)}
    if isinstance(leaf, jax.Array):
        weak = {"weak": True} if leaf.weak_type else {}
        return {"type": "array", **tensors.add(name, leaf), **weak}
    if isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, str):
        node = {"type": "numpy", **tensors.add(name, np.asarray(leaf))}
        if np.ma.isMaskedArray(leaf):
            node["mask"] = tensors.add(f"{name}.mask", np.ma.getmaskarray(leaf))
        return node
    if isinstance(leaf, str | int):
        return leaf
    # JSON has no NaN or inf.
    if isinstance(leaf, float):
        return {"type": "float", "value": repr(float(leaf))}
    if isinstance(leaf, complex):
        return {"type": "complex", "real": repr(leaf.real), "imag": repr(leaf.imag)}
    if callable(leaf):
        held = [_write_leaf(x, tensors, f"{name}.{i}") for i, x in enumerate(arrays_to_store(leaf))]
        return {"type": "omitted", **({"arrays": held} if held else {})}
    raise TypeError(
        f"The leaves of `tree` must be arrays, QArrays, numbers, strings or functions, but one is "
        f"a {type(leaf).__name__}."
    )


def read_tree(root: Any, tensors: TensorReader, for_like: bool = False) -> Any:
    """The tree in Python's own containers. `for_like`, it has `Omitted` and `Settings` too."""
    # Equal nodes were one QArray. Plain arrays are often shared by chance, as the zeros of an
    # optimizer's state are. So each gets its own memory, to be written to or donated.
    qarrays: dict[str, QArray] = {}

    def read(node: Any) -> Any:
        if node is None or isinstance(node, str | int):
            return node
        match node["type"]:
            case "dict" | "qparams":
                items = {read(key): read(child) for key, child in node["items"]}
                if len(items) < len(node["items"]):
                    raise ValueError("A dict has the same key twice.")
                if for_like and "settings" in node:
                    fields = {name: decoded(x) for name, x in node["settings"].items()}
                    items[Settings] = Settings(fields, node.get("base"))
                return QParams(**items) if node["type"] == "qparams" else items
            case "list":
                return list(map(read, node["items"]))
            case "tuple":
                return tuple(map(read, node["items"]))
            case "float":
                return float(node["value"])
            case "complex":
                return complex(float(node["real"]), float(node["imag"]))
            case "omitted":
                arrays = [_read_array(array, tensors) for array in node.get("arrays", ())]
                return Omitted(arrays) if for_like else arrays or None
            case "partly_quantized":
                return PartlyQuantized(*(read(node[key]) for key in ("base", "where", "floats")))
            case "qarray":
                if (text := json.dumps(node)) not in qarrays:
                    qarrays[text] = read_qarray(node, tensors)
                return qarrays[text]
        return _read_array(node, tensors)

    return read(root)


def _read_array(node: Node, tensors: TensorReader) -> Any:
    match node["type"]:
        case "key":
            return jax.random.wrap_key_data(jax.device_put(tensors.read(node)), impl=node["impl"])
        case "array":
            array = on_device(tensors.read(node))
            return _weakly_typed(array) if node.get("weak") else array
        case "numpy" if "mask" in node:
            return np.ma.array(tensors.read(node), mask=tensors.read(node["mask"]))
        case "numpy":
            return tensors.read(node)
    raise ValueError(f"A node has the unknown type {node['type']!r}.")


def _weakly_typed(array: Any) -> Any:
    """A weak type gives way to that of the other operand, as a Python number's does."""
    weak = jnp.full(array.shape, array.dtype.type(0).item())
    return weak.at[...].set(array) if weak.dtype == array.dtype else array
