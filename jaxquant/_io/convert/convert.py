"""`convert_checkpoint`: checks where it may write, then quantizes each tensor as it is written."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxquant._extras import needs_extra
from jaxquant._io.architectures import fused_groups, is_tied
from jaxquant._io.checkpoint import Checkpoint, Entries, Entry
from jaxquant._io.convert.companions import find_companions, weight_files
from jaxquant._io.convert.overwrite import (
    check_keeps_choice,
    check_keeps_files,
    check_keeps_name,
    check_may_replace,
)
from jaxquant._io.convert.schemes import check_request, choose_schemes
from jaxquant._io.folders import locate
from jaxquant._io.gguf.config import is_config
from jaxquant._io.gguf.model import has_copied_head
from jaxquant._io.gguf.write import check_gguf
from jaxquant._io.load import load_checkpoint, read_files
from jaxquant._io.native.container import save
from jaxquant._io.native.replace import replacing_in_folder
from jaxquant._io.save import FOLDER, GGUF, check_target, entries_of, write_entries
from jaxquant._io.settings import Settings, online_rotation, quantization_of
from jaxquant._io.text import report, shown
from jaxquant._ops.calibrate.calibrate import calibrate
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn

_NOT_WRITTEN = ".onnx", ".bin", ".pt", ".pth", ".npz", ".json"
# All that a GGUF file's metadata is made from.
_FOR_GGUF = ".json", ".jinja", ".model"


def convert_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    file: str | None = None,
    weights: str | Callable[[Checkpoint, str | None], Mapping[str, Any]] | None = None,
    block_size: int | None = None,
    embeddings: str | None = None,
    keep: Sequence[str] = (),
    method: str | Callable[[Checkpoint, dict[str, Scheme]], Mapping[str, Any]] | None = None,
    force: bool = False,
    verbose: bool = False,
) -> Checkpoint:
    """Copies a model, with its config and tokenizer, into another format, and may quantize it.

    Tensors are read and converted one at a time. `source` is never replaced or hidden, and `out`
    only once the new files are complete. A warning names each matrix that does not get the scheme
    that was asked for. It needs `jaxquant[checkpoints]`.

    Args:
      source: What `load_checkpoint` opens.
      out: A .gguf file, a .safetensors file for `load`, or else a folder in compressed-tensors.
      file: Which file of `source`, if it holds several checkpoints.
      weights: The name of a preset or format for the matrices, as in `quantize_model`, or of a
        mixture of llama.cpp's, such as "q4_k_m". None changes no value. A function is called once
        `out` has been checked, with the `Checkpoint` and "gguf", "compressed-tensors" or None, and
        returns all the tensors to write.
      block_size: How many weights share a scale. By default the preset's, 32 under 8 bits, or else
        a row. GGUF takes none.
      embeddings: A name for the embeddings and the output layer, or "float" to leave them. The
        default is "q8_0", but "float" in a folder.
      keep: Glob patterns for the names of tensors to leave as floats.
      method: "minmax", the default, or "mse", as in `calibrate`. A function is called with the
        `Checkpoint` and a dict of schemes, both under transformers' names, and returns a mapping
        with a `QArray` for each of those.
      force: Whether to replace an `out` that exists: a folder with all that it holds.
      verbose: Whether to show progress, and the other weights in `source` that are not copied.

    Returns:
      What was written, opened.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     source, out = f"{folder}/float.safetensors", f"{folder}/small.safetensors"
      ...     jq.save(source, {"up.weight": jnp.ones((4, 64))})
      ...     jq.convert_checkpoint(source, out, weights="q4_0")["up.weight"]
      QArray(float32[4,64], Scheme('q4_0'), 144 bytes)
    """
    origin, path = check_target("source", source), check_target("out", out)
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise ValueError(
            f"`out` must be a .gguf file, a .safetensors file or a folder: {str(path)!r}."
        )
    format = {".gguf": GGUF, ".safetensors": None}.get(suffix, FOLDER)
    request = check_request(format, weights, block_size, embeddings, keep, method)
    check_keeps_name(path, origin)
    if not origin.exists():
        # Before the download.
        check_may_replace(path, format == FOLDER, force)
    with needs_extra("checkpoints", "`convert_checkpoint`"):
        folder, files = locate(source, file, None)
        entries, config = read_files(folder, files, "transformers" if callable(method) else None)
    companions, left_behind = list[str](), list[str]()
    if format and (is_config(config) or origin.is_dir()):
        companions, left_behind = find_companions(folder, files, config.get("model_type"))
    copies = {n: folder.fetch(n) for n in companions if format == FOLDER or n.endswith(_FOR_GGUF)}
    check_keeps_files(path, [*map(folder.fetch, weight_files(folder, files)), *copies.values()])
    check_keeps_choice(path, folder, files[0], is_named=bool(file) or origin.is_file())
    check_may_replace(path, format == FOLDER, force)

    metadata, outcomes = _metadata_for(format, config, copies), dict[str, str]()
    if weights:
        if quantized := [name for name, entry in entries.items() if entry.scheme]:
            raise ValueError(
                f"Quantizing needs a float model, but {shown(quantized[0])} is quantized."
            )
        # It names the types that the tensors had.
        metadata.pop("general.file_type", None)
    if format and (callable(weights) or callable(method)):
        # Calibrated as two tables, a tied one would come out as two.
        if is_tied(config, entries) and has_copied_head(entries):
            del entries["lm_head.weight"]
        if format == GGUF:
            check_gguf(entries, metadata)  # Before what may take hours.
    if callable(weights):
        entries = entries_of(weights(Checkpoint(entries, config), format))
    elif request:
        schemes, outcomes = choose_schemes(entries, config, files[0], request, format == FOLDER)
        floats = Checkpoint(entries, config)
        if callable(method):
            fitted = method(floats, schemes)
            entries = entries | entries_of({name: fitted[name] for name in schemes})
        else:
            entries = entries | _quantizing(floats, schemes, request.method)
    _write(path, format, entries, metadata, copies, verbose)
    report(outcomes)
    if verbose and format == FOLDER and left_behind:
        print(f"Other weights are not copied: {', '.join(map(shown, left_behind))}.")
    return load_checkpoint(path)


def _metadata_for(
    format: str | None, metadata: dict[str, Any], copies: Mapping[str, Path]
) -> dict[str, Any]:
    is_gguf = "general.architecture" in metadata
    if format == FOLDER and is_gguf:
        raise ValueError("A folder needs the config of transformers, which a GGUF file lacks.")
    if not format and online_rotation(quantization_of(Settings(metadata, "`source`"))):
        raise ValueError("`source` needs the rotations in its config, which `out` cannot hold.")
    if format == GGUF and is_config(metadata):
        if "tokenizer.json" not in copies:
            raise ValueError("llama.cpp needs a tokenizer, but `source` has no tokenizer.json.")
        return metadata | {"tokenizer": copies["tokenizer.json"].parent}
    if format and not is_gguf and not is_config(metadata):
        runtimes = "llama.cpp" if format == GGUF else "transformers and vLLM"
        warn(f"`source` has no config, without which {runtimes} cannot run `out`.")
    return dict(metadata) if is_gguf or format == FOLDER else {}


def _quantizing(floats: Checkpoint, schemes: Mapping[str, Scheme], method: str) -> Entries:
    """Entries that quantize their tensors as they are read."""
    shapes = floats.shapes
    sharing = [name for name, scheme in schemes.items() if scheme.divide_by_tensor_scale]
    fused = {name: group for group in fused_groups(sharing) for name in group}

    def finite(name: str) -> jax.Array:
        if not is_all_finite(x := floats[name]):
            raise ValueError(f"The tensor {shown(name)} holds NaN or ±inf, which has no code.")
        return x

    @functools.cache
    def peak(name: str) -> float:
        return float(jnp.abs(finite(name)).max())

    def rounded(x: jax.Array, scheme: Scheme) -> QArray:
        return quantize(x, scheme, None if method == "minmax" else calibrate(x, scheme, method))

    def quantized(name: str) -> QArray:
        x = finite(name)
        if name not in fused:
            return rounded(x, schemes[name])
        # One more row, of the group's largest value, gives each of them the same tensor scale.
        # If their types differ, only float32 is sure to hold that value.
        dtype = x.dtype if all(shapes[n].dtype == x.dtype for n in fused[name]) else jnp.float32
        row = jnp.full((1, x.shape[1]), max(map(peak, fused[name])), dtype)
        return rounded(jnp.vstack([x.astype(row.dtype), row]), schemes[name])[:-1].astype(x.dtype)

    def entry(name: str, x: jax.ShapeDtypeStruct) -> Entry:
        q: QArray = jax.eval_shape(functools.partial(quantize, scheme=schemes[name]), x)
        return Entry(q.shape, q.dtype, q.scheme, q.nbytes, functools.partial(quantized, name))

    return {name: entry(name, x) for name, x in shapes.items() if name in schemes}


def _write(
    path: Path,
    format: str | None,
    entries: Entries,
    metadata: dict[str, Any],
    copies: Mapping[str, Path],
    verbose: bool,
) -> None:
    total = sum(entry.nbytes for entry in entries.values())
    # An argument overrides tqdm's own variable.
    is_hidden = not verbose or bool(os.environ.get("TQDM_DISABLE"))
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=is_hidden) as progress:

        def counted(entry: Entry) -> Any:
            tensor = entry.open()
            progress.update(entry.nbytes)
            return tensor

        entries = {n: e._replace(open=functools.partial(counted, e)) for n, e in entries.items()}
        if format is None:
            save(path, dict(Checkpoint(entries, metadata)))
        elif format == GGUF:
            write_entries(path, entries, format, metadata)
        else:
            with replacing_in_folder(path, os.listdir(path) if path.is_dir() else ()) as draft:
                write_entries(draft, entries, format, metadata)
                for name, file in copies.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, draft / name)
