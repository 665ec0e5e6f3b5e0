"""`save` and `load`: the safetensors file around a tree."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from jaxquant._arguments.paths import listed
from jaxquant._extras import needs_extra
from jaxquant._io.native.arrays import TensorReader, TensorWriter
from jaxquant._io.native.description import description_in, metadata_for
from jaxquant._io.native.like import fill
from jaxquant._io.native.nodes import read_tree, write_tree
from jaxquant._io.native.replace import replacing
from jaxquant._io.native.stream import write_safetensors

# Any field of a damaged description may hold any JSON.
_MALFORMED = (AttributeError, OverflowError, RecursionError, TypeError, ValueError)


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
    target, writer = _check_path(path), TensorWriter()
    with replacing(target) as file:
        metadata = metadata_for(write_tree(tree, writer))
        write_safetensors(file, writer.tensors, metadata)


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

    source = _check_path(path)
    name = repr(str(source))
    # Python's errors for a missing file, a folder or a lack of permission are the clearer ones.
    source.open("rb").close()
    try:
        opened = safe_open(source, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{name} is truncated, or is no safetensors file: {error}") from None
    with opened as file:
        description = description_in(name, file.metadata() or {})
        reader = TensorReader(file.keys(), file.get_tensor)
        try:
            tree = read_tree(description["tree"], reader, for_like=like is not None)
            if reader.unread:
                raise ValueError(f"Nothing describes the tensors {listed(sorted(reader.unread))}.")
        except KeyError as error:
            raise ValueError(f"{name} is inconsistent. A node lacks the field {error}.") from None
        except (*_MALFORMED, SafetensorError) as error:
            raise ValueError(f"{name} is inconsistent. {error}") from error
    return tree if like is None else fill(like, tree)


def _check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a Path, but is a {type(path).__name__}.")
    # A folder that is really named "~" keeps its files.
    is_literal = os.path.lexists(os.fspath(path).partition(os.sep)[0])
    return Path(path if is_literal else os.path.expanduser(path))
