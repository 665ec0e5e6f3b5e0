"""`save` and `load`: the safetensors file around a tree."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxquant._arguments.paths import listed
from jaxquant._extras import needs_extra
from jaxquant._io.native.arrays import TensorReader, TensorWriter
from jaxquant._io.native.like import fill
from jaxquant._io.native.nodes import read_tree, write_tree
from jaxquant._io.native.replace import replacing
from jaxquant._io.native.stream import write_safetensors

VERSION = 2
# The file's metadata has one entry: JSON with the version, the tree's nodes, and their checksum.
_KEY = "jaxquant"
_LAST_FIELD = ', "checksum": '
# Any field of a damaged description may hold any JSON.
_MALFORMED = (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays and `QArray`s to a safetensors file, bit for bit.

    An existing file is replaced only once the new one is complete. An array that stands at several
    places is stored once. Nothing is pickled: numbers and strings are stored as JSON, and of a
    function only the arrays that it holds. Any other object that holds arrays but is no pytree is
    refused.

    Args:
      path: The file.
      tree: Any pytree. `load` reads it back.

    Example:
      >>> jq.save("model.safetensors", {"w": jq.quantize(jnp.ones(64), "int4"), "step": 7})
      >>> jq.load("model.safetensors")
      {'w': QArray(float32[64], Scheme('int4'), 36 bytes), 'step': 7}
    """
    target, writer = check_path(path), TensorWriter()
    with replacing(target) as file:
        head = json.dumps({"version": VERSION, "tree": write_tree(tree, writer)}).removesuffix("}")
        write_safetensors(file, writer.tensors, {_KEY: _with_checksum(head)})


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a file that `save` wrote. One that is truncated, damaged or newer is refused.

    JAX arrays come back on the default device, and NumPy arrays as such. So do 64-bit arrays
    without `jax_enable_x64`: nothing is narrowed. It needs `jaxquant[files]`.

    Args:
      path: The file.
      like: A tree with the same paths and shapes, whose classes and functions the result takes.
        It may be unquantized, or come from `jax.eval_shape`. Schemes and adapters' `alpha` come
        from the file.

    Returns:
      The tree. Without `like`, dicts, lists, tuples and `QParams` are rebuilt, any other container
      becomes a dict, and a function becomes None, or a list of the arrays that it held.

    Example:
      >>> import collections
      >>> layer = collections.namedtuple("Layer", ["weight"])(jnp.ones((2, 8)))
      >>> jq.save("model.safetensors", jq.quantize_tree(layer, "int8"))
      >>> jq.load("model.safetensors", like=layer)
      Layer(weight=QArray(float32[2,8], Scheme('int8'), 20 bytes))
    """
    with needs_extra("files", "`load`"):
        from safetensors import SafetensorError, safe_open

    source = check_path(path)
    # Python's errors for a missing file, a folder or a lack of permission are the clearer ones.
    source.open("rb").close()
    try:
        # It stays open, so a `save` to the same path in the meantime does no harm.
        with safe_open(source, "numpy") as file, root_node(source, file.metadata() or {}) as root:
            reader = TensorReader(file.keys(), file.get_tensor)
            tree = read_tree(root, reader, for_like=like is not None)
            if reader.unread:
                raise ValueError(f"Nothing describes the tensors {listed(sorted(reader.unread))}.")
    except SafetensorError as error:
        cause = f"is truncated, or is no safetensors file: {error}"
        raise ValueError(f"{str(source)!r} {cause}") from None
    return tree if like is None else fill(like, tree)


@contextlib.contextmanager
def root_node(path: Path, metadata: dict[str, str]) -> Iterator[Any]:
    """The root of a file's description. What fails in the block is blamed on the file."""
    name = repr(str(path))
    description = _description(name, metadata)
    try:
        yield description["tree"]
    except KeyError as error:
        raise ValueError(f"{name} is inconsistent. A node lacks the field {error}.") from None
    except _MALFORMED as error:
        raise ValueError(f"{name} is inconsistent. {error}") from error


def check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a Path, but is a {type(path).__name__}.")
    # A folder that is really named "~" keeps its files.
    is_literal = os.path.lexists(os.fspath(path).partition(os.sep)[0])
    return Path(path if is_literal else os.path.expanduser(path))


def _description(name: str, metadata: dict[str, str]) -> dict[str, Any]:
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
