"""Opens what a command reads: another tool's checkpoint, or a file of `save`."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._arguments.paths import Keys, path_of
from jaxquant._extras import needs_extra
from jaxquant._io.checkpoint import Checkpoint, Entry
from jaxquant._io.load import load_checkpoint
from jaxquant._io.native.arrays import Node, TensorReader, _dtype_named
from jaxquant._io.native.container import _MALFORMED, _check_path
from jaxquant._io.native.description import description_in
from jaxquant._io.native.nodes import read_tree
from jaxquant._io.native.qarrays import scheme_from
from jaxquant._io.safetensors.parts import Stored, open_tensors
from jaxquant._io.text import shown
from jaxquant._types.scheme import Scheme, named_axes, with_axes


def open_source(source: str, file: str | None, *, whole: bool = False) -> Checkpoint:
    """`whole` refuses a saved tree with settings beside its arrays, such as an adapter's alpha."""
    path = _check_path(source) / (file or "")
    if path.is_file() and _starts_as_safetensors(path):
        with needs_extra("files", "Reading safetensors"):
            tensors, metadata = open_tensors(path)
        if "jaxquant" in metadata:
            return _saved(repr(str(path)), tensors, metadata, whole)
    return load_checkpoint(source, file=file)


def _starts_as_safetensors(path: Path) -> bool:
    """`save` takes any name for its file."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def _saved(
    label: str, tensors: dict[str, Stored], metadata: dict[str, str], whole: bool
) -> Checkpoint:
    """Arrays go by their paths in the tree. Its numbers and strings become the metadata."""
    root = description_in(label, metadata).get("tree")
    with_settings: list[str] = []

    def read(node: Any) -> Any:
        return read_tree(node, TensorReader(list(tensors), lambda name: tensors[name].part()))

    def leaves(node: Any, keys: Keys) -> Iterator[tuple[str, Any]]:
        if not isinstance(node, dict) or "items" not in node:
            yield path_of(keys) or "array", node
        elif node["type"] in ("list", "tuple"):
            for index, child in enumerate(node["items"]):
                yield from leaves(child, (*keys, index))
        else:
            if "settings" in node:
                with_settings.append(path_of(keys))
            for key, child in node["items"]:
                yield from leaves(child, (*keys, read(key)))

    entries, others = {}, {}
    try:
        for name, node in leaves(root, ()):
            while name in entries:
                name += "#"
            if isinstance(node, dict) and "shape" in node:
                nbytes = sum(_nbytes(tensors[part]) for part in _tensors_of(node))
                entries[name] = _entry(node, nbytes, partial(read, node))
            elif (value := read(node)) is not None:
                others[name] = value
    except (*_MALFORMED, LookupError) as error:
        raise ValueError(f"{label} is inconsistent: {error!r}.") from error
    if whole and with_settings:
        raise ValueError(
            f"{label} has settings at {shown(with_settings[0])}, which would be lost. Merge its "
            f"adapters and quantizers, and save the weights alone."
        )
    return Checkpoint(entries, others)


def _entry(node: Node, nbytes: int, read: Any) -> Entry:
    stored, dtype = tuple(node["shape"]), _dtype_named(node["dtype"])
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


def _nbytes(tensor: Stored) -> int:
    return math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
