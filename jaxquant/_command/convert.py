"""`jaxquant convert`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxquant._checkpoints.checkpoint import Checkpoint, Entry
from jaxquant._checkpoints.folders import INDEX, Folder, locate, shards_of
from jaxquant._checkpoints.gguf.config import is_config
from jaxquant._checkpoints.gguf.types import BLOCK_TYPES
from jaxquant._checkpoints.safetensors.read import shard_names
from jaxquant._checkpoints.save import save_checkpoint
from jaxquant._command.choices import FLOAT, Choices, choose_schemes
from jaxquant._command.inspect import summary
from jaxquant._command.source import open_source
from jaxquant._convert.quantize import quantize
from jaxquant._files.container import _check_path, save
from jaxquant._files.replace import replacing
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn

_GGUF, _OURS, _FOLDER = "gguf", "jaxquant", "compressed-tensors"
_NOT_WRITTEN = ".onnx", ".bin", ".pt", ".pth", ".npz", ".json"
# What transformers needs beside the weights and the config.
_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *("spiece.model", "sentencepiece.bpe.model", "chat_template.json"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
)


def convert(
    source: str,
    target: str,
    file: str | None,
    weights: str | None,
    block_size: int | None,
    embeddings: str | None,
    keep: list[str] | None,
    method: str | None,
    quiet: bool,
) -> None:
    """Quantizes a float checkpoint, or puts a checkpoint into another container."""
    path = _check_path(target)
    format = _format_of(path)
    if not weights and (block_size is not None or embeddings or keep or method):
        raise ValueError("--block-size, --embeddings, --keep and --method need --weights.")
    if format == _GGUF:
        _check_gguf_holds(weights, embeddings, block_size)
    checkpoint = open_source(source, file)
    folder, files = locate(source, file, None)
    _check_is_elsewhere(path, folder, files)
    metadata, entries, choices = dict(checkpoint.metadata), checkpoint._entries, Choices({}, [])
    companions = _companions(folder) if is_config(metadata) and format != _OURS else {}
    if weights:
        embeddings = embeddings or (FLOAT if format == _FOLDER else "q8_0")
        choices = choose_schemes(entries, weights, block_size, embeddings, keep or [])
        if format == _FOLDER:
            choices.schemes.update(_with_dividing_tensor_scales(choices.schemes))
        # It names the types that the tensors had.
        metadata.pop("general.file_type", None)
    metadata = _metadata_for(format, metadata, companions)

    total = sum(entry.nbytes for entry in entries.values())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=quiet) as progress:
        converted = {
            name: _converted(name, checkpoint, choices.schemes.get(name), method, progress.update)
            for name in entries
        }
        _write(path, format, Checkpoint(converted, metadata), companions)
    if not quiet:
        written = open_source(target, None)._entries.values()
        print(*choices.notes, f"Wrote {target}:", summary(written), sep="\n")


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _NOT_WRITTEN:
        raise ValueError(
            f"OUT must be a .gguf file, a .safetensors file or a folder: {str(path)!r}."
        )
    return {".gguf": _GGUF, ".safetensors": _OURS}.get(suffix, _FOLDER)


def _check_gguf_holds(weights: str | None, embeddings: str | None, block_size: int | None) -> None:
    presets = [kind.preset for kind in BLOCK_TYPES]
    for option, name in ("--weights", weights), ("--embeddings", embeddings):
        if name not in (None, FLOAT, *presets):
            raise ValueError(
                f"GGUF has no {name}, so {option} must be one of {', '.join(presets)}."
            )
    if block_size is not None:
        raise ValueError("GGUF's types have fixed blocks, so they take no --block-size.")


def _check_is_elsewhere(target: Path, folder: Folder, files: list[str]) -> None:
    """The float weights could not be had back. A link or the Hub's cache may lead to them too."""
    if not target.exists():
        return
    names = {shard for name in files for shard in shards_of(name)}
    if files[0].endswith(INDEX):
        names.update(shard_names(folder, files[0]).values())
    paths = [folder.fetch(name) for name in names if name in folder.names]
    if any(target.samefile(place) for p in paths for place in (p, p.parent, p.resolve().parent)):
        raise ValueError(f"OUT is {str(target)!r}, which would replace IN.")


def _with_dividing_tensor_scales(schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """compressed-tensors has nvfp4 in that form alone."""
    return {
        name: dataclasses.replace(scheme, divide_by_tensor_scale=True)
        for name, scheme in schemes.items()
        if scheme.format == "nvfp4"
    }


def _companions(folder: Folder) -> dict[str, Path]:
    return {name: folder.fetch(name) for name in _COMPANIONS if name in folder.names}


def _metadata_for(
    format: str, metadata: dict[str, Any], companions: Mapping[str, Path]
) -> dict[str, Any]:
    is_gguf = "general.architecture" in metadata
    if format == _FOLDER and is_gguf:
        raise ValueError("A folder needs the config of transformers, which a GGUF file lacks.")
    if format == _GGUF and is_config(metadata):
        if "tokenizer.json" not in companions:
            raise ValueError("llama.cpp needs a tokenizer, but IN has no tokenizer.json.")
        return metadata | {"tokenizer": companions["tokenizer.json"].parent}
    if format == _GGUF and not is_gguf:
        warn("IN has no config, so OUT gets no metadata, without which llama.cpp cannot run it.")
    if format == _FOLDER and not is_config(metadata):
        warn("IN has no config, without which transformers and vLLM cannot run OUT.")
    return metadata if is_gguf or format == _FOLDER else {}


def _converted(
    name: str,
    checkpoint: Checkpoint,
    scheme: Scheme | None,
    method: str | None,
    advance: Callable[[int], Any],
) -> Entry:
    entry = checkpoint._entries[name]

    def read() -> Any:
        tensor = checkpoint[name]
        if scheme is not None:
            if not is_all_finite(tensor):
                raise ValueError(
                    f"The tensor {name!r} holds NaN or ±inf, which no code stands for."
                )
            tensor = calibrate_and_quantize(tensor, scheme, method or "minmax", 99.99)
        advance(entry.nbytes)
        return jax.device_get(tensor)

    if scheme is None:
        return entry._replace(read=read, deferred=None)
    abstract = jax.ShapeDtypeStruct(entry.shape, entry.dtype)
    q: QArray = jax.eval_shape(partial(quantize, scheme=scheme), abstract)
    return Entry(entry.shape, q.dtype, q.scheme, q.nbytes, read)


def _write(path: Path, format: str, tensors: Checkpoint, companions: Mapping[str, Path]) -> None:
    if format == _OURS:
        save(path, dict(tensors))
        return
    copies = {name: file.read_bytes() for name, file in companions.items() if format == _FOLDER}
    save_checkpoint(path, tensors, format=format, metadata=tensors.metadata)
    for name, data in copies.items():
        # What a link leads to is another model's.
        if (path / name).is_symlink():
            (path / name).unlink()
        with replacing(path / name) as file:
            file.write(data)
