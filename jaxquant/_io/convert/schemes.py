"""Which scheme `convert_checkpoint` gives each tensor. With no model to trace, it goes by names."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from jaxquant._io.architectures import (
    input_axis,
    is_head,
    is_router,
    is_table,
    is_tied,
    model_types,
    own_name,
)
from jaxquant._io.checkpoint import Entries
from jaxquant._io.convert.mixtures import HEAD_PRESET, MIXTURES, layer_of, preset_in
from jaxquant._io.gguf.llama import stays_float
from jaxquant._io.gguf.types import GGUF_PRESETS
from jaxquant._io.safetensors.runtimes import unloadable
from jaxquant._io.save import FOLDER, GGUF
from jaxquant._io.text import shown
from jaxquant._ptq.targets import GGUF_FALLBACKS, whole_block
from jaxquant._types.checks import check_choice
from jaxquant._types.formats import Trellis
from jaxquant._types.groups import Shape
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.names import CODE_FORMATS, VALUE_DTYPES
from jaxquant._types.presets import PRESETS
from jaxquant._types.scheme import Scheme, named_axes, with_axes

_FLOAT = "float"
# A trellis needs the rotation that `quantize_model` gives it.
_NAMES = [
    *PRESETS,
    *(name for name, f in CODE_FORMATS.items() if f.bits <= 8 and not isinstance(f, Trellis)),
]
# For a model, the last two have the blocks and scales of Q4_0 and Q5_0.
_GGUF_NAMES = [*GGUF_PRESETS, "int4", "int5"]
_SENSITIVE = re.compile(r"norm|bias|position_emb|token_type|wpe")
_UNKNOWN = "`source` does not say which of their axes are inputs; `quantize_model` finds that out"


class Request(NamedTuple):
    weights: str
    block_size: int | None
    embeddings: str | None  # None leaves them to the mixture.
    keep: Sequence[str]
    method: Any


def check_request(
    format: str | None,
    weights: Any,
    block_size: int | None,
    embeddings: str | None,
    keep: Sequence[str],
    method: Any,
) -> Request | None:
    """None unless `weights` names a scheme."""
    if weights is None or callable(weights):
        if block_size is not None or embeddings or keep or method:
            raise ValueError(
                "`block_size`, `embeddings`, `keep` and `method` need `weights` to name a scheme."
            )
        return None
    if weights not in MIXTURES:
        embeddings = embeddings or (_FLOAT if format == FOLDER else "q8_0")
    elif format == FOLDER or block_size is not None:
        raise ValueError(f"{weights} is a mixture of GGUF's types, for no folder or `block_size`.")
    named = ("weights", weights, MIXTURES), ("embeddings", embeddings or _FLOAT, (_FLOAT,))
    for argument, name, more in named:
        check_choice(argument, name, (*_NAMES, *more))
        if format == GGUF and name not in (*_GGUF_NAMES, *more):
            raise ValueError(
                f"GGUF has no {name}, so `{argument}` must be one of {', '.join(_GGUF_NAMES)}."
            )
    if format == GGUF and block_size is not None:
        raise ValueError("GGUF's types have fixed blocks, so they take no `block_size`.")
    if not callable(method):
        method = check_choice("method", method or "minmax", ("minmax", "mse"))
    return Request(
        weights, block_size, embeddings, [keep] if isinstance(keep, str) else keep, method
    )


def choose_schemes(
    entries: Entries, config: Mapping[str, Any], file: str, request: Request, is_for_folder: bool
) -> tuple[dict[str, Scheme], dict[str, str]]:
    """The schemes of the tensors to quantize, and what became of those that did not get theirs."""
    for pattern in request.keep:
        if not any(fnmatchcase(name, pattern) for name in entries):
            raise ValueError(f"`keep` {pattern!r} matches no tensor.")
    has_tied_head, depth = is_tied(config, entries), 1 + max(map(layer_of, entries), default=0)
    schemes, reasons, outcomes = {}, {}, {}
    for name, entry in entries.items():
        is_embedding = is_table(name) or is_head(name)
        wanted = (is_embedding and request.embeddings) or request.weights
        if wanted in MIXTURES:
            is_output = is_head(name) or (is_embedding and has_tied_head)
            wanted = HEAD_PRESET if is_output else preset_in(wanted, name, depth)
        is_weight = len(entry.shape) > 1 and entry.dtype in VALUE_DTYPES and entry.nbytes
        if wanted == _FLOAT or not is_weight or any(fnmatchcase(name, p) for p in request.keep):
            continue
        if _SENSITIVE.search(own_name(name)) or is_router(name):
            reasons[name] = "they are small and matter much"
            continue
        if isinstance(axis := _contracting_axis(name, entry.shape, file.lower(), config), str):
            reasons[name] = axis
            continue
        if is_embedding:
            scheme = weight_scheme(wanted, in_blocks=has_tied_head)
        else:
            scheme = _in_blocks_of(request.block_size, wanted)
        if entry.shape[axis] % (length := whole_block(scheme)):
            why = f"their rows are no multiple of {length}"
            if wanted not in GGUF_FALLBACKS or entry.shape[axis] % 32:
                reasons[name] = why
                continue
            scheme = weight_scheme(GGUF_FALLBACKS[wanted])
            outcomes[name] = f"Given {GGUF_FALLBACKS[wanted]}, as {why}"
        schemes[name] = _for_tensor(scheme, axis, len(entry.shape), is_for_folder)
    if is_for_folder:
        reasons |= unloadable(schemes, {name: e.shape for name, e in entries.items()}, config)
    if not (schemes := {name: schemes[name] for name in schemes if name not in reasons}):
        examples = [f" Tensors such as {shown(n)} stay floats, as {reasons[n]}." for n in reasons]
        raise ValueError(
            f"`source` has no float matrix that {request.weights} fits.{''.join(examples[-1:])}"
        )
    return schemes, outcomes | {name: f"Not quantized, as {why}" for name, why in reasons.items()}


def _contracting_axis(name: str, shape: Shape, file: str, config: Mapping[str, Any]) -> int | str:
    """Or else why the tensor stays float."""
    if file.endswith(".gguf"):
        if (model := config.get("general.architecture")) and stays_float(name, shape):
            return f"llama.cpp's {shown(model)} wants them as floats"
        return -1 if len(shape) <= 3 else "they are convolutions"
    if file.endswith(".onnx"):
        # Exporters keep a module's name whether or not they transpose its weight.
        return _UNKNOWN
    if len(shape) > 2:
        return "they are convolutions or stacks, whose input axes `source` does not state"
    return input_axis(name, shape, model_types(config)) or _UNKNOWN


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
