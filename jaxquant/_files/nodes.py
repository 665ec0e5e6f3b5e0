"""A pytree as JSON nodes that name its tensors, and back."""

import json
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.arrays import from_torch
from jaxquant._arguments.paths import Keys, check_depth, children, is_stored_leaf, path_of, unboxed
from jaxquant._files.arrays import Node, TensorReader, TensorWriter, is_key, on_device
from jaxquant._files.callables import check_can_be_omitted
from jaxquant._files.qarrays import read_qarray, write_qarray
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.suspect import warn


def write_tree(tree: Any, tensors: TensorWriter, keys: Keys = ()) -> Any:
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
    nodes = [(key, write_tree(child, tensors, (*keys, key))) for key, child in items]
    if type(tree) in (list, tuple):
        return {"type": type(tree).__name__, "items": [node for _, node in nodes]}
    return {
        "type": "qparams" if type(tree) is QParams else "dict",
        "items": [[_write_key(key, keys), node] for key, node in nodes],
    }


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
    if is_key(leaf):
        return {"type": "key", "impl": str(jax.random.key_impl(leaf)), **tensors.add(name, leaf)}
    if isinstance(leaf, jax.Array):
        return {"type": "array", **tensors.add(name, leaf)}
    if isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, str):
        if np.ma.is_masked(leaf):
            warn(f"The mask of the array at {name!r} is not saved. Make `.mask` a leaf of its own.")
        return {"type": "numpy", **tensors.add(name, np.asarray(leaf))}
    if isinstance(leaf, str | int):
        return leaf
    # JSON has no NaN or inf.
    if isinstance(leaf, float):
        return {"type": "float", "value": repr(float(leaf))}
    if isinstance(leaf, complex):
        return {"type": "complex", "real": repr(leaf.real), "imag": repr(leaf.imag)}
    if callable(leaf):
        check_can_be_omitted(name, leaf)
        return {"type": "omitted"}
    raise TypeError(
        f"The leaves of `tree` must be arrays, QArrays, numbers, strings or functions, but one is "
        f"a {type(leaf).__name__}."
    )


def read_tree(root: Any, tensors: TensorReader, omitted: Any) -> Any:
    """The tree in Python's own containers, with `omitted` wherever a function was."""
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
                return omitted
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
            return on_device(tensors.read(node))
        case "numpy":
            return tensors.read(node)
    raise ValueError(f"A node has the unknown type {node['type']!r}.")
