"""`save_checkpoint`: hands tensors to the writer of a format."""

import os
from collections.abc import Mapping
from typing import Any

from jaxquant._extras import needs_extra
from jaxquant._files.container import _check_path
from jaxquant._types.checks import check_choice


def save_checkpoint(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    format: str,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint that other tools read."""
    check_choice("format", format, ("gguf",))
    with needs_extra("checkpoints", "`save_checkpoint`"):
        from jaxquant._checkpoints.gguf.write import write_gguf

        write_gguf(_check_path(path), tensors, dict(metadata or {}))
