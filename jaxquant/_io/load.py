"""`load_checkpoint`: finds the files, and hands them to the reader of their container."""

from __future__ import annotations

import os
from typing import Any

from jaxquant._extras import needs_extra
from jaxquant._io.checkpoint import Checkpoint, Entries
from jaxquant._io.folders import INDEX, Folder, locate, shards_of
from jaxquant._io.gguf.read import read_gguf
from jaxquant._io.onnx.read import read_onnx
from jaxquant._io.placement import shardings_by_name
from jaxquant._io.safetensors.read import read_safetensors
from jaxquant._io.saved import is_saved, read_saved
from jaxquant._io.text import refusing_in_one_line
from jaxquant._types.checks import check_choice


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    file: str | None = None,
    revision: str | None = None,
    names: str | None = None,
    shardings: Any = None,
) -> Checkpoint:
    """Opens a model that another tool wrote. Its weights stay packed, and keep their values.

    It reads GGUF, ONNX and safetensors: plain, FP8, compressed-tensors, MXFP4, AWQ, GPTQ,
    AutoRound, ModelOpt, bitsandbytes and MLX, and files of `save`. Each tensor has the name and
    shape that it has in the float model. An unknown setting is refused by name, as it may change
    what the tensors mean. No code from a file runs. It needs `jaxquant[checkpoints]`.

    Args:
      path: A file, a folder, or the name of a model on the Hugging Face Hub, as in "owner/model".
      file: Which file of the folder or Hub repository, if it holds several checkpoints.
      revision: A branch, tag or commit on the Hub.
      names: "transformers" gives a Llama-style GGUF file the names and the row order that
        transformers uses. None keeps the file's own.
      shardings: Where tensors go, written as for the float model: one sharding, a dict from
        patterns of names to shardings in which the first match wins, or a function of a name and a
        shape. A `PartitionSpec` takes the current mesh, and None the default device.

    Returns:
      A mapping from names to tensors, each of which is read when it is looked up.

    Example:
      >>> import tempfile
      >>> weights = {"w.weight": jq.quantize(jnp.ones((4, 64)), jq.Scheme("int4", block_size=32))}
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jq.save_checkpoint(folder, weights, format="compressed-tensors")
      ...     dict(jq.load_checkpoint(folder))
      {'w.weight': QArray(float32[4,64], Scheme('int4', block_size=32), 160 bytes)}
    """
    if names is not None:
        check_choice("names", names, ("transformers",), "None")
    with needs_extra("checkpoints", "`load_checkpoint`"):
        entries, metadata = read_files(*locate(path, file, revision), names)
    shapes = {name: entry.shape for name, entry in entries.items()}
    return Checkpoint(entries, metadata, shardings_by_name(shardings, shapes))


@refusing_in_one_line()
def read_files(
    folder: Folder, files: list[str], names: str | None = None
) -> tuple[Entries, dict[str, Any]]:
    file = files[0]
    if folder.root and len(files) == 1 and is_saved(folder.fetch(file)):
        return read_saved(folder.fetch(file))
    if file.lower().endswith((".safetensors", INDEX)):
        return read_safetensors(folder, files)
    if file.lower().endswith(".onnx"):
        return read_onnx(folder, file)
    if file.lower().endswith(".gguf"):
        folder.check_has(shards_of(file), "which its other shards call for")
        return read_gguf(list(map(folder.fetch, shards_of(file))), names)
    raise ValueError(
        f"{file!r} is no .safetensors, .gguf or .onnx file. Pickles, such as the .bin and .pt "
        f"files of PyTorch, can run code and are not read."
    )
