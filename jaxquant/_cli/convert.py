"""`jaxquant convert`."""

import functools
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxquant._cli.choices import FLOAT, Choices, Request, choose_schemes
from jaxquant._cli.companions import Companions, find_companions
from jaxquant._cli.inspect import summary
from jaxquant._cli.source import open_source
from jaxquant._cli.target import (
    check_keeps_choice,
    check_keeps_files,
    check_keeps_name,
    check_may_replace,
)
from jaxquant._io.architectures import fused_groups
from jaxquant._io.checkpoint import Checkpoint, Entry
from jaxquant._io.folders import INDEX, Folder, locate, shards_of
from jaxquant._io.gguf.config import is_config
from jaxquant._io.gguf.types import BLOCK_TYPES
from jaxquant._io.native.container import save
from jaxquant._io.native.replace import replacing_in_folder
from jaxquant._io.safetensors.read import shard_names
from jaxquant._io.save import check_target, save_checkpoint
from jaxquant._io.settings import Settings, online_rotation, quantization_of
from jaxquant._io.text import report, shown
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn

_GGUF, _OURS, _FOLDER = "gguf", "jaxquant", "compressed-tensors"
_NOT_WRITTEN = ".onnx", ".bin", ".pt", ".pth", ".npz", ".json"
# All that a GGUF file's metadata is made from.
_FOR_GGUF = ".json", ".jinja", ".model"


def convert(
    source: str,
    target: str,
    file: str | None,
    weights: str | None,
    block_size: int | None,
    embeddings: str | None,
    keep: list[str] | None,
    method: str | None,
    force: bool,
    quiet: bool,
) -> None:
    """Quantizes a float checkpoint, or puts a checkpoint into another container."""
    origin, path = check_target("IN", source), check_target("OUT", target)
    format = _format_of(path)
    if not weights and (block_size is not None or embeddings or keep or method):
        raise ValueError("--block-size, --embeddings, --keep and --method need --weights.")
    if format == _GGUF:
        _check_gguf_holds(weights, embeddings, block_size)
    check_keeps_name(path, origin)
    if not origin.exists():
        # Before the download.
        check_may_replace(path, format == _FOLDER, force)
    checkpoint = open_source(source, file, whole=True)
    folder, files = locate(source, file, None)
    own = _files_of_weights(folder, files)
    companions = Companions([], [])
    if format != _OURS and (is_config(checkpoint.metadata) or origin.is_dir()):
        root = folder.fetch(files[0]).parent if origin.exists() else None
        companions = find_companions(folder, root, checkpoint.metadata.get("model_type"))
    wanted = [name for name in companions.names if format == _FOLDER or name.endswith(_FOR_GGUF)]
    copies = {name: folder.fetch(name) for name in wanted if name not in own}
    check_keeps_files(path, [*map(folder.fetch, own), *copies.values()])
    check_keeps_choice(path, folder, files[0], is_named=bool(file) or origin.is_file())
    check_may_replace(path, format == _FOLDER, force)

    metadata, choices = _metadata_for(format, checkpoint.metadata, copies), Choices({}, {})
    if weights:
        embeddings = embeddings or (FLOAT if format == _FOLDER else "q8_0")
        request = Request(weights, block_size, embeddings, keep or [])
        choices = choose_schemes(checkpoint, files[0], request, format == _FOLDER)
        # It names the types that the tensors had.
        metadata.pop("general.file_type", None)
    total = sum(entry.nbytes for entry in checkpoint._entries.values())
    # An argument overrides tqdm's own variable.
    is_hidden = quiet or bool(os.environ.get("TQDM_DISABLE"))
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=is_hidden) as progress:
        entries = _converted(checkpoint, choices.schemes, method or "minmax", progress.update)
        _write(path, format, Checkpoint(entries, metadata), copies)
    report(choices.outcomes)
    if not quiet:
        if format == _FOLDER and (others := [n for n in companions.other_weights if n not in own]):
            print(f"Other weights are not copied: {', '.join(map(shown, others))}.")
        written = open_source(str(path.absolute()), None)._entries.values()
        print(f"Wrote {target}:", summary(written), sep="\n")


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _NOT_WRITTEN:
        raise ValueError(
            f"OUT must be a .gguf file, a .safetensors file or a folder: {str(path)!r}."
        )
    return {".gguf": _GGUF, ".safetensors": _OURS}.get(suffix, _FOLDER)


def _check_gguf_holds(weights: str | None, embeddings: str | None, block_size: int | None) -> None:
    # For a model, these two have the blocks and scales of Q4_0 and Q5_0.
    names = [*(kind.preset for kind in BLOCK_TYPES), "int4", "int5"]
    for option, name in ("--weights", weights), ("--embeddings", embeddings):
        if name not in (None, FLOAT, *names):
            raise ValueError(f"GGUF has no {name}, so {option} must be one of {', '.join(names)}.")
    if block_size is not None:
        raise ValueError("GGUF's types have fixed blocks, so they take no --block-size.")


def _files_of_weights(folder: Folder, files: list[str]) -> set[str]:
    names = {shard for name in files for shard in shards_of(name)}
    if files[0].endswith(INDEX):
        names.update(shard_names(folder, files[0]).values())
    return {name for name in names if name in folder.names}


def _metadata_for(
    format: str, metadata: dict[str, Any], companions: Mapping[str, Path]
) -> dict[str, Any]:
    is_gguf = "general.architecture" in metadata
    if format == _FOLDER and is_gguf:
        raise ValueError("A folder needs the config of transformers, which a GGUF file lacks.")
    if format == _OURS and online_rotation(quantization_of(Settings(metadata, "IN"))):
        raise ValueError("IN's weights need the rotations in its config, which OUT cannot hold.")
    if format == _GGUF and is_config(metadata):
        if "tokenizer.json" not in companions:
            raise ValueError("llama.cpp needs a tokenizer, but IN has no tokenizer.json.")
        return metadata | {"tokenizer": companions["tokenizer.json"].parent}
    if format == _GGUF and not is_gguf:
        warn("IN has no config, so OUT gets no metadata, without which llama.cpp cannot run it.")
    if format == _FOLDER and not is_config(metadata):
        warn("IN has no config, without which transformers and vLLM cannot run OUT.")
    return dict(metadata) if is_gguf or format == _FOLDER else {}


def _converted(
    checkpoint: Checkpoint,
    schemes: Mapping[str, Scheme],
    method: str,
    advance: Callable[[int], Any],
) -> dict[str, Entry]:
    """Entries that quantize their tensors as they are read."""
    sharing = [name for name, scheme in schemes.items() if scheme.divide_by_tensor_scale]
    fused = {name: group for group in fused_groups(sharing) for name in group}

    def finite(name: str) -> jax.Array:
        if not is_all_finite(tensor := checkpoint[name]):
            raise ValueError(
                f"The tensor {shown(name)} holds NaN or ±inf, which no code stands for."
            )
        return tensor

    @functools.cache
    def peak(name: str) -> float:
        return float(jnp.abs(finite(name)).max())

    def quantized(name: str) -> QArray:
        tensor = finite(name)
        if name not in fused:
            return calibrate_and_quantize(tensor, schemes[name], method, 99.99)
        # One more row, of the group's largest value, gives each of them the same tensor scale.
        row = jnp.full((1, tensor.shape[1]), max(map(peak, fused[name])), tensor.dtype)
        return calibrate_and_quantize(jnp.vstack([tensor, row]), schemes[name], method, 99.99)[:-1]

    def converted(name: str, entry: Entry) -> Entry:
        def read() -> Any:
            tensor = quantized(name) if name in schemes else checkpoint[name]
            advance(entry.nbytes)
            return jax.device_get(tensor)

        if name not in schemes:
            return entry._replace(read=read, deferred=None)
        abstract = jax.ShapeDtypeStruct(entry.shape, entry.dtype)
        q: QArray = jax.eval_shape(functools.partial(quantize, scheme=schemes[name]), abstract)
        return Entry(entry.shape, q.dtype, q.scheme, q.nbytes, read)

    return {name: converted(name, entry) for name, entry in checkpoint._entries.items()}


def _write(path: Path, format: str, tensors: Checkpoint, copies: Mapping[str, Path]) -> None:
    if format == _OURS:
        save(path, dict(tensors))
    elif format == _GGUF:
        save_checkpoint(path, tensors, format=format)
    else:
        with replacing_in_folder(path, os.listdir(path) if path.is_dir() else ()) as draft:
            save_checkpoint(draft, tensors, format=format)
            for name, file in copies.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, draft / name)
