"""Lists a file of `save` as a checkpoint, from its description alone."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxquant._arguments.paths import Keys, path_of
from jaxquant._io.checkpoint import Entries, Entry, refusing
from jaxquant._io.native.arrays import Node, TensorReader, dtype_named
from jaxquant._io.native.container import root_node
from jaxquant._io.native.nodes import read_tree
from jaxquant._io.native.qarrays import scheme_from
from jaxquant._io.safetensors.parts import open_tensors
from jaxquant._io.text import shown
from jaxquant._types.scheme import Scheme, named_axes, with_axes


def is_saved(path: Path) -> bool:
    """By how its header starts, since `save` takes any name for its file."""
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"jaxquant"')


def read_saved(path: Path) -> tuple[Entries, dict[str, Any]]:
    """Arrays go by their paths in the tree. Its numbers and strings become the metadata."""
    label, (tensors, metadata) = repr(str(path)), open_tensors(path)

    def read(node: Any) -> Any:
        return read_tree(node, TensorReader(list(tensors), lambda name: tensors[name].part()))

    def leaves(node: Any, keys: Keys, refusal: str) -> Iterator[tuple[str, Any, str]]:
        if not isinstance(node, dict) or "items" not in node:
            yield path_of(keys) or "array", node, refusal
        elif node["type"] in ("list", "tuple"):
            for index, child in enumerate(node["items"]):
                yield from leaves(child, (*keys, index), refusal)
        else:
            if "settings" in node:
                refusal = (
                    f"{label} has settings at {shown(path_of(keys))}, which would be lost. Read it "
                    f"with `jaxquant.load`, and merge its adapters and quantizers."
                )
            for key, child in node["items"]:
                yield from leaves(child, (*keys, read(key)), refusal)

    entries, others = {}, {}
    with root_node(path, metadata) as root:
        for name, node, refusal in leaves(root, (), ""):
            while name in entries:
                name += "#"
            if isinstance(node, dict) and "shape" in node:
                nbytes = sum(tensors[part].nbytes for part in _tensors_of(node))
                opener = refusing(refusal) if refusal else partial(read, node)
                entries[name] = _entry(node, nbytes, opener)
            elif (value := read(node)) is not None:
                others[name] = value
    return entries, others


def _entry(node: Node, nbytes: int, read: Any) -> Entry:
    stored, dtype = tuple(node["shape"]), dtype_named(node["dtype"])
    if node["type"] != "qarray":
        return Entry(stored, dtype, None, nbytes, read)
    order, scheme = node["transpose"], _scheme(node)
    blocks = named_axes(scheme, len(stored)).items()
    moved = {order.index(axis + len(order)) - len(order): block for axis, block in blocks}
    return Entry(
        tuple(stored[axis] for axis in order), dtype, with_axes(scheme, moved), nbytes, read
    )


def _scheme(node: Node) -> Scheme:
    if node["scale"].get("type") != "qarray":
        return scheme_from(node["scheme"])
    try:
        return scheme_from(
            node["scheme"] | {"scale_scheme": node["scale"]["scheme"] | {"axis": -1}}
        )
    except ValueError:
        # A move can leave the two levels with blocks that no scheme describes.
        return scheme_from(node["scheme"])


def _tensors_of(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "tensor" in node:
            yield node["tensor"]
        for child in node.values():
            yield from _tensors_of(child)
