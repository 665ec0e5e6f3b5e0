"""Which scheme `jaxquant convert` gives each tensor. With no model to trace, it goes by names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxquant._checkpoints.checkpoint import Entry
from jaxquant._types.names import CODE_FORMATS, VALUE_DTYPES
from jaxquant._types.presets import PRESETS
from jaxquant._types.scheme import Scheme

FLOAT = "float"
SCHEME_NAMES = [*PRESETS, *(name for name, format in CODE_FORMATS.items() if format.bits <= 8)]

# For rows that are no multiple of a preset's long blocks. These are llama-quantize's choices.
_FALLBACKS = {
    **dict.fromkeys(["binary", "ternary", "q2_k", "q3_k"], "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"},
}
# Small tensors that matter much, among them the routers of experts.
_SPARED = re.compile(r"norm|bias|router|gate_inp|\.gate\.weight|position_emb|token_type|wpe")
_EMBEDDINGS = re.compile(r"embed|token_embd|wte|lm_head|^(output|(model\.)?shared)\.weight")


class Choices(NamedTuple):
    schemes: dict[str, Scheme]  # For the tensors to quantize.
    notes: list[str]


def choose_schemes(
    entries: Mapping[str, Entry],
    weights: str,
    block_size: int | None,
    embeddings: str,
    keep: Sequence[str],
) -> Choices:
    if quantized := [name for name, entry in entries.items() if entry.scheme]:
        raise ValueError(f"--weights needs a float model, but {quantized[0]!r} is quantized.")
    for pattern in keep:
        if not any(fnmatchcase(name, pattern) for name in entries):
            raise ValueError(f"--keep {pattern!r} matches no tensor.")
    schemes, misfits = {}, defaultdict(list)
    for name, entry in entries.items():
        wanted, block = (embeddings, None) if _EMBEDDINGS.search(name) else (weights, block_size)
        is_kept = _SPARED.search(name) or any(fnmatchcase(name, pattern) for pattern in keep)
        is_matrix = len(entry.shape) in (2, 3) and entry.dtype in VALUE_DTYPES and entry.nbytes
        if wanted == FLOAT or is_kept or not is_matrix:
            continue
        scheme, row = _scheme(wanted, block, entry), entry.shape[-1]
        if row % (length := _whole_block(scheme)) == 0:
            schemes[name] = scheme
        elif wanted in _FALLBACKS and row % 32 == 0:
            schemes[name] = Scheme(_FALLBACKS[wanted])
            misfits[_FALLBACKS[wanted], length].append(name)
        else:
            misfits["not quantized", length].append(name)
    if not schemes:
        raise ValueError(f"IN has no float matrix that {weights} fits.")
    return Choices(schemes, [_note(names, *why) for why, names in misfits.items()])


def _note(names: list[str], outcome: str, length: int) -> str:
    if len(names) == 1:
        return f"1 tensor, {names[0]!r}, is {outcome}, as its rows are no multiple of {length}."
    return (
        f"{len(names)} tensors, such as {names[0]!r}, are {outcome}, as their rows are no multiple "
        f"of {length}."
    )


def _scheme(name: str, block_size: int | None, entry: Entry) -> Scheme:
    if name in PRESETS:
        return Scheme(name, block_size=block_size)
    # Runtimes keep such scales in the model's own type.
    rows = None if block_size else tuple(range(len(entry.shape) - 1))
    return Scheme(name, axis=rows, block_size=block_size, scale_dtype=entry.dtype)


def _whole_block(scheme: Scheme) -> int:
    if not isinstance(scheme.block_size, int):
        return 1
    return scheme.block_size * (_whole_block(scheme.scale_scheme) if scheme.scale_scheme else 1)
