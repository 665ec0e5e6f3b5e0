"""`load_checkpoint`: finds the files, and hands them to the reader of their container."""

import os

from jaxquant._checkpoints.checkpoint import Checkpoint
from jaxquant._extras import needs_extra
from jaxquant._files.container import _check_path


def load_checkpoint(path: str | os.PathLike[str], *, names: str | None = None) -> Checkpoint:
    """Opens a checkpoint that another tool wrote."""
    source = _check_path(path)
    source.open("rb").close()
    with needs_extra("checkpoints", "`load_checkpoint`"):
        if source.suffix == ".gguf":
            from jaxquant._checkpoints.gguf.read import read_gguf

            return Checkpoint(*read_gguf(source, names=names))
        if source.suffix == ".onnx":
            from jaxquant._checkpoints.onnx import read_onnx

            return Checkpoint(*read_onnx(source))
    raise ValueError(f"`path` is {str(source)!r}, which is no .gguf or .onnx file.")
