"""The JSON in a file's metadata: the format's version, the tree's nodes, and their checksum."""

import json
import zlib
from typing import Any

VERSION = 2
_KEY = "jaxquant"
_LAST_FIELD = ', "checksum": '


def metadata_for(root: Any) -> dict[str, str]:
    head = json.dumps({"version": VERSION, "tree": root}).removesuffix("}")
    return {_KEY: _with_checksum(head)}


def description_in(name: str, metadata: dict[str, str]) -> dict[str, Any]:
    """The description of the file `name`, once its version and checksum are known to be good."""
    if _KEY not in metadata:
        raise ValueError(
            f"{name} is a safetensors file that `jaxquant.save` did not write. Read it with "
            f"`safetensors.numpy.load_file`."
        )
    text = metadata[_KEY]
    try:
        description = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{name} is inconsistent. Its description is not JSON: {error}") from None
    version = description.get("version") if isinstance(description, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{name} is inconsistent. Its format version is {version!r}.")
    if version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, but this jaxquant reads only up to {VERSION}. "
            f"Upgrade jaxquant."
        )
    if version > 1 and text != _with_checksum(text.rpartition(_LAST_FIELD)[0]):
        raise ValueError(f"{name} is inconsistent. Its description does not match its checksum.")
    return description


def _with_checksum(head: str) -> str:
    return f"{head}{_LAST_FIELD}{zlib.crc32(head.encode())}}}"
