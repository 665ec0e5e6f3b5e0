"""The files that go with a model's weights: its tokenizer, processors, code, licence and so on."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from jaxquant._io.folders import INDEX, Folder, shards_of
from jaxquant._io.safetensors.read import shard_names
from jaxquant._io.safetensors.write import CONFIG
from jaxquant._io.settings import SIDE_FILES, read_json

# The model's weights in any format, and a trainer's state. Adapters and small heads are not.
_WEIGHTS = re.compile(
    r"(?!adapter).*\.(safetensors\.index\.json|gguf|onnx(.data)?|tflite|mlmodel|nemo|partial)"
    r"|(model|.*-\d{5}).*\.safetensors"
    r"|((pytorch|tf|flax|rust|openvino)_model|model|consolidated|optimizer)\b.*"
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|npz)(\.index\.json)?"
)
# sentence-transformers numbers the folders of its modules, some of which have weights.
_MODULE = re.compile(r"\d+_[A-Za-z]|\w+_\d+_[A-Z]")


def find_companions(
    folder: Folder, files: list[str], model_type: object
) -> tuple[list[str], list[str]]:
    """The paths to copy, and the files and subfolders with other weights, which stay behind."""
    names = set(folder.names if folder.root is None else _files_below(folder.root, ()))
    own = weight_files(folder, files)
    # Offline, the Hub's cache lists folders too.
    names -= {str(parent) for name in names for parent in PurePosixPath(name).parents}
    paths = [PurePosixPath(name) for name in sorted(names - {CONFIG, *SIDE_FILES})]
    paths = [path for path in paths if not any(map(_is_hidden, path.parts))]
    # Where the weights have no usual name, any file of their kind may be another copy.
    are_usual = not names.isdisjoint({"model.safetensors", f"model{INDEX}"})
    tops = {path.parts[0] for path in paths if any(map(_WEIGHTS.fullmatch, path.parts))}
    tops |= {path.parts[0] for path in paths if path.suffix == ".safetensors" and not are_usual}

    def is_part(subfolder: str) -> bool:
        """Such as a speech model's vocoder, and not the same model in another form."""
        config = f"{subfolder}/{CONFIG}"
        own = read_json(folder, config).get("model_type") if config in names else None
        return own not in (None, model_type) or _MODULE.match(subfolder) is not None

    others = {top for top in tops if top in names or not is_part(top)}
    copies = [str(path) for path in paths if path.parts[0] not in others and str(path) not in own]
    return copies, sorted(others - own)


def weight_files(folder: Folder, files: list[str]) -> set[str]:
    names = {shard for name in files for shard in shards_of(name)}
    if files[0].endswith(INDEX):
        names.update(shard_names(folder, files[0]).values())
    return {name for name in names if name in folder.names}


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "lost+found")


def _files_below(path: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, but not to a folder that holds them."""
    above = (*above, path.resolve())
    for name in os.listdir(path):
        child = path / name
        if child.is_file():
            yield name
        elif child.is_dir() and not _is_hidden(name):
            is_loop = any(folder.is_relative_to(child.resolve()) for folder in above)
            if not is_loop:
                yield from (f"{name}/{file}" for file in _files_below(child, above))
