"""Which scheme `jaxquant convert` gives each tensor. With no model to trace, it goes by names."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxquant._io.architectures import (
    input_axis,
    is_head,
    is_router,
    is_table,
    is_tied,
    model_types,
    own_name,
)
from jaxquant._io.checkpoint import Checkpoint
from jaxquant._io.gguf.llama import stays_float
from jaxquant._io.safetensors.runtimes import unloadable
from jaxquant._io.text import shown
from jaxquant._types.groups import Shape
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.names import CODE_FORMATS, VALUE_DTYPES
from jaxquant._types.presets import PRESETS
from jaxquant._types.scheme import Scheme, named_axes, with_axes

FLOAT = "float"
SCHEME_NAMES = [*PRESETS, *(name for name, format in CODE_FORMATS.items() if format.bits <= 8)]

# For rows that are no multiple of a preset's long blocks. These are llama-quantize's choices.
_FALLBACKS = {
    **dict.fromkeys(["binary", "ternary", "q2_k", "q3_k"], "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"},
}
_SENSITIVE = re.compile(r"norm|bias|position_emb|token_type|wpe")
_UNKNOWN = "IN does not say which of their axes are inputs, which `quantize_model` finds by use"

# The axis that a tensor's product contracts, from its name and shape, or else why it stays float.
AxisFinder = Callable[[str, Shape], int | str]


class Request(NamedTuple):
    weights: str
    block_size: int | None
    embeddings: str
    keep: Sequence[str]


class Choices(NamedTuple):
    schemes: dict[str, Scheme]  # For the tensors to quantize.
    outcomes: dict[str, str]  # For those that do not get what was asked.


def choose_schemes(
    checkpoint: Checkpoint, file: str, request: Request, is_for_folder: bool
) -> Choices:
    entries, config = checkpoint._entries, checkpoint.metadata
    if quantized := [name for name, entry in entries.items() if entry.scheme]:
        raise ValueError(f"--weights needs a float model, but {shown(quantized[0])} is quantized.")
    for pattern in request.keep:
        if not any(fnmatchcase(name, pattern) for name in entries):
            raise ValueError(f"--keep {pattern!r} matches no tensor.")
    find_axis, has_tied_head = _axis_finder(file, config), is_tied(config, entries)
    schemes, reasons, outcomes = {}, {}, {}
    for name, entry in entries.items():
        is_embedding = is_table(name) or is_head(name)
        wanted = request.embeddings if is_embedding else request.weights
        is_weight = len(entry.shape) > 1 and entry.dtype in VALUE_DTYPES and entry.nbytes
        if wanted == FLOAT or not is_weight or any(fnmatchcase(name, p) for p in request.keep):
            continue
        if _SENSITIVE.search(own_name(name)) or is_router(name):
            reasons[name] = "they are small and matter much"
            continue
        if isinstance(axis := find_axis(name, entry.shape), str):
            reasons[name] = axis
            continue
        if is_embedding:
            scheme = weight_scheme(wanted, in_blocks=has_tied_head)
        else:
            scheme = _in_blocks_of(request.block_size, wanted)
        if entry.shape[axis] % (length := _whole_block(scheme)):
            why = f"their rows are no multiple of {length}"
            if wanted not in _FALLBACKS or entry.shape[axis] % 32:
                reasons[name] = why
                continue
            scheme = weight_scheme(_FALLBACKS[wanted])
            outcomes[name] = f"Given {_FALLBACKS[wanted]}, as {why}"
        schemes[name] = _for_tensor(scheme, axis, len(entry.shape), is_for_folder)
    if is_for_folder:
        reasons |= unloadable(schemes, {name: e.shape for name, e in entries.items()}, config)
    if not (schemes := {name: schemes[name] for name in schemes if name not in reasons}):
        raise ValueError(f"IN has no float matrix that {request.weights} fits.{_example(reasons)}")
    return Choices(
        schemes, outcomes | {n: f"Not quantized, as {why}" for n, why in reasons.items()}
    )


def _axis_finder(file: str, config: Mapping[str, object]) -> AxisFinder:
    types = model_types(config)

    def in_gguf(name: str, shape: Shape) -> int | str:
        if (model := config.get("general.architecture")) and stays_float(name, shape):
            return f"llama.cpp's {shown(model)} wants them as floats"
        return -1 if len(shape) <= 3 else "they are convolutions"

    def in_onnx(name: str, shape: Shape) -> int | str:
        # Exporters keep a module's name whether or not they transpose its weight.
        return _UNKNOWN

    def by_name(name: str, shape: Shape) -> int | str:
        if len(shape) > 2:
            return "they are convolutions or stacks, whose input axes IN does not state"
        return input_axis(name, shape, types) or _UNKNOWN

    return {"gguf": in_gguf, "onnx": in_onnx}.get(file.lower().rpartition(".")[2], by_name)


def _in_blocks_of(block_size: int | None, name: str) -> Scheme:
    if block_size is None:
        return weight_scheme(name)
    return dataclasses.replace(weight_scheme(name, in_blocks=True), block_size=block_size)


def _for_tensor(scheme: Scheme, input_axis: int, ndim: int, is_for_folder: bool) -> Scheme:
    """From that for an (out, in) matrix."""
    if is_for_folder and scheme.format == "nvfp4":
        # compressed-tensors has it in this form alone.
        scheme = dataclasses.replace(scheme, divide_by_tensor_scale=True)
    axes = named_axes(scheme, 2)
    if input_axis == -2:
        return with_axes(scheme, {-3 - axis: block for axis, block in axes.items()})
    # Each expert of a stack has scales of its own.
    return with_axes(scheme, dict.fromkeys(range(-ndim, -1), 1)) if -2 in axes else scheme


def _whole_block(scheme: Scheme) -> int:
    if not isinstance(scheme.block_size, int):
        return 1
    return scheme.block_size * (_whole_block(scheme.scale_scheme) if scheme.scale_scheme else 1)


def _example(reasons: Mapping[str, str]) -> str:
    if not reasons:
        return ""
    name, why = list(reasons.items())[-1]
    return f" Tensors such as {shown(name)} stay floats, as {why}."
