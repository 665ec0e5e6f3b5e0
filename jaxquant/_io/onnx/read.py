"""Finds the weights of an ONNX model, by the nodes that take them."""

import itertools
import posixpath
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._io.checkpoint import Entry, entry_for
from jaxquant._io.deferred import computed
from jaxquant._io.folders import Folder
from jaxquant._io.onnx.operators import read_dequantize_linear, read_matmul_nbits
from jaxquant._io.onnx.tensors import Constant, constant_of
from jaxquant._types.qarray import QArray


class _Operator(NamedTuple):
    read: Callable[..., QArray]
    weight: slice  # Which of its inputs hold the weight.
    most_inputs: int
    attributes: tuple[str, ...]


_OPERATORS = {
    "MatMulNBits": _Operator(
        read_matmul_nbits,
        slice(1, 5),
        6,
        ("K", "N", "bits", "block_size", "weight_prepacked", "accuracy_level"),
    ),
    "DequantizeLinear": _Operator(
        read_dequantize_linear, slice(0, 3), 3, ("axis", "block_size", "output_dtype")
    ),
}
_DOMAINS = "", "ai.onnx", "com.microsoft"
# What onnxruntime's quantizers add to the name of the float weight.
_SUFFIX = re.compile(r"(_DQ)?_Q\d(G\d+)?$|_quantized$|\.qweight$")


def read_onnx(folder: Folder, file: str) -> tuple[dict[str, Entry], dict[str, Any]]:
    model = _parsed(path := folder.fetch(file))
    _rename_apart(model.graph, {}, set())
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    initializers = {t.name: t for graph in graphs for t in graph.initializer}
    tensors = initializers | {
        node.output[0]: attribute.t
        for node in nodes
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("Constant", "value") and node.output
    }
    # On the Hub, external data must be downloaded first.
    fields = (field for tensor in tensors.values() for field in tensor.external_data)
    for location in {posixpath.normpath(f.value) for f in fields if f.key == "location"}:
        if location in folder.names:
            folder.fetch(location)
    constants = {
        name: constant_of(name, tensor, path)
        for name, tensor in tensors.items()
        if tensor.data_type != tensor.STRING
    }
    weights: dict[Any, QArray] = {}
    absorbed: set[str] = set()
    used_as_they_are: set[str] = set()
    for node in nodes:
        parts = _parts_of_weight(node, constants)
        if parts:
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            key = node.op_type, parts, tuple(sorted(attributes.items()))
            weights[key] = _read_weight(node, attributes, [constants.get(part) for part in parts])
        absorbed.update(parts)
        used_as_they_are.update(set(node.input) - set(parts))
    entries = {
        name: entry_for(computed(constant.shape, constant.dtype, constant.values))
        for name, constant in constants.items()
        if name in initializers and (name in used_as_they_are or name not in absorbed)
    }
    for (_, (codes, *_), _), weight in weights.items():
        entries[_free_name(codes, entries)] = entry_for(weight)
    return entries, {field.key: field.value for field in model.metadata_props}


def _parsed(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.HasField("graph"):
        raise ValueError(f"{str(path)!r} is truncated, or is no ONNX model.")
    # protobuf gives bytes for a string that is not UTF-8.
    if damaged := [name for name in _names(model) if not isinstance(name, str)]:
        raise ValueError(f"{str(path)!r} is damaged: the name {damaged[0]!r:.80} is not UTF-8.")
    if any(graph.sparse_initializer for graph in _graphs(model.graph)):
        raise ValueError(f"{str(path)!r} has a `sparse_initializer`, which cannot be read.")
    return model


def _names(model: Any) -> Iterator[Any]:
    for graph in _graphs(model.graph):
        yield from (value.name for value in (*graph.input, *graph.initializer))
        for node in graph.node:
            yield from (*node.input, *node.output, *(field.name for field in node.attribute))


def _graphs(graph: Any) -> Iterator[Any]:
    """With the branches and the bodies of loops."""
    yield graph
    for inner in _inner_graphs(graph):
        yield from _graphs(inner)


def _inner_graphs(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _rename_apart(graph: Any, outer: dict[str, str], taken: set[str]) -> None:
    """Two branches may each have a value of the same name. The later one gets a number."""
    own = [value.name for value in (*graph.input, *graph.initializer)]
    own += [name for node in graph.node for name in node.output if name]
    scope = dict(outer)
    for name in dict.fromkeys(own):
        scope[name] = _first_free(name, taken)
        taken.add(scope[name])
    for tensor in graph.initializer:
        tensor.name = scope[tensor.name]
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [scope.get(name, name) for name in names]
    for inner in _inner_graphs(graph):
        _rename_apart(inner, scope, taken)


def _parts_of_weight(node: Any, constants: dict[str, Constant]) -> tuple[str, ...]:
    """Their names, with "" for one that is left out. Empty unless all are constants."""
    if node.op_type not in _OPERATORS or node.domain not in _DOMAINS:
        return ()
    parts = tuple(node.input[_OPERATORS[node.op_type].weight])
    is_weight = len(parts) > 1 and all(parts[:2]) and all(p in constants for p in parts if p)
    return parts if is_weight else ()


def _read_weight(node: Any, attributes: dict[str, int], parts: list[Any]) -> QArray:
    operator = _OPERATORS[node.op_type]
    try:
        for attribute in node.attribute:
            if attribute.name not in operator.attributes or attribute.type != attribute.INT:
                raise ValueError(
                    f"It has the attribute {attribute.name!r}, but only the integers "
                    f"{', '.join(operator.attributes)} can be read."
                )
        if any(node.input[operator.most_inputs :]):
            raise ValueError(f"It has more than the {operator.most_inputs} inputs that are known.")
        return operator.read(attributes, *parts)
    except ValueError as error:
        raise ValueError(f"The {node.op_type} of {parts[0].name!r} is refused. {error}") from None


def _free_name(codes: str, taken: dict[str, Entry]) -> str:
    as_float = _SUFFIX.sub(lambda match: ".weight" if match[0] == ".qweight" else "", codes)
    return as_float if as_float not in taken else _first_free(codes, taken)


def _first_free(name: str, taken: Container[str]) -> str:
    choices = itertools.chain([name], (f"{name}#{count}" for count in itertools.count(2)))
    return next(choice for choice in choices if choice not in taken)
