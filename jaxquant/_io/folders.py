"""A folder on disk or on the Hub, and which of its files is the checkpoint."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._arguments.paths import listed
from jaxquant._io.native.container import check_path

INDEX = ".safetensors.index.json"
# By preference, where a folder holds several kinds.
_SUFFIXES = (INDEX, ".safetensors", ".gguf", ".onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


class Folder(NamedTuple):
    label: str
    names: Collection[str]
    fetch: Callable[[str], Path]  # Downloads the file, if it must.
    root: Path | None = None  # None on the Hub.

    def check_has(self, names: list[str], why: str) -> None:
        if missing := [name for name in names if name not in self.names]:
            raise FileNotFoundError(f"{self.label!r} lacks {listed(missing)}, {why}.")

    def below(self, subfolder: str) -> "Folder":
        start = f"{subfolder}/"
        names = [name.removeprefix(start) for name in self.names if name.startswith(start)]
        return Folder(f"{self.label}/{subfolder}", names, lambda name: self.fetch(start + name))


def locate(path: Any, file: Any, revision: Any) -> tuple[Folder, list[str]]:
    """The folder, and the checkpoint's file in it. Shards without an index are all listed."""
    local = check_path(path)
    for name, value in ("file", file), ("revision", revision):
        if not isinstance(value, str | None):
            raise TypeError(f"`{name}` must be a string, but is {value!r}.")
    if _is_hub_name(path):
        folder = _on_hub(path, revision)
        if file is not None:
            subfolder, _, file = file.rpartition("/")
            folder = folder.below(subfolder) if subfolder else folder
    elif not local.exists():
        raise FileNotFoundError(
            f"`path` is {str(local)!r}, which is no file or folder, nor a Hub name such as "
            f"'owner/model'."
        )
    elif revision is not None:
        raise ValueError(f"`revision` is for Hub names, but `path` is {str(local)!r} on disk.")
    elif file is None and local.is_dir():
        folder = on_disk(local)
    elif file is None or local.is_dir():
        local = local / (file or "")
        folder, file = on_disk(local.parent), local.name
    else:
        raise ValueError(f"`file` is for folders, but `path` is the file {str(local)!r}.")
    if file is not None and file not in folder.names:
        raise FileNotFoundError(
            f"{folder.label!r} has no file {file!r}. Its checkpoints: {listed(_choices(folder))}."
        )
    return folder, shards_of(only_checkpoint(folder)) if file is None else [file]


def shards_of(name: str) -> list[str]:
    """All of a series such as "model-00001-of-00003.gguf", or else `name` alone."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    stem, _, count, suffix = shard.groups()
    return [f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1)] or [name]


def _choices(folder: Folder) -> list[str]:
    firsts = {_SHARD.sub(r"\1-00001-of-\3\4", name) for name in folder.names}
    # Copies from macOS leave a hidden "._" file beside each real one.
    return sorted(name for name in firsts if name.endswith(_SUFFIXES) and name[0] != ".")


def only_checkpoint(folder: Folder) -> str:
    # As transformers does. An index beside a whole model is often left from another.
    for name in "model.safetensors", f"model{INDEX}":
        if name in folder.names:
            return name
    choices = _choices(folder)
    for suffix in _SUFFIXES:
        if found := [name for name in choices if name.endswith(suffix) and "/" not in name]:
            if len(found) == 1:
                return found[0]
            break
    if choices:
        raise ValueError(
            f"Choose one of the checkpoints of {folder.label!r} with `file=`: {listed(choices)}."
        )
    pickles = [name for name in folder.names if name.endswith((".bin", ".pt", ".pth"))]
    raise FileNotFoundError(
        f"{folder.label!r} holds no .safetensors, .gguf or .onnx file."
        + (f" Pickles such as {min(pickles)!r} can run code, and are not read." if pickles else "")
    )


def _is_hub_name(path: Any) -> bool:
    if not isinstance(path, str) or not _HUB_NAME.fullmatch(path):
        return False
    # A slip in the name of a file should not become a request.
    return not os.path.lexists(path) and not path.endswith(_SUFFIXES)


def on_disk(path: Path) -> Folder:
    # Tensors are read later, perhaps from another working directory.
    return Folder(str(path), set(os.listdir(path)), path.absolute().joinpath, path.absolute())


def _on_hub(name: str, revision: str | None) -> Folder:
    import huggingface_hub as hub
    from huggingface_hub.errors import RevisionResolutionError

    try:
        # One commit for all files. Without a connection, it is the one in the cache.
        commit = hub.resolve_revision(name, revision=revision)
        names = _files_on_hub(name, commit)
    except (OSError, RevisionResolutionError) as error:
        at = "" if revision is None else f" at the revision {revision!r}"
        raise FileNotFoundError(
            f"`path` is {name!r}, which is not on disk, and the Hub did not give it{at}. {error}"
        ) from error
    return Folder(name, names, lambda file: Path(hub.hf_hub_download(name, file, revision=commit)))


def _files_on_hub(name: str, commit: str) -> set[str]:
    import huggingface_hub as hub
    from huggingface_hub.errors import HTTPError

    try:
        return set(hub.list_repo_files(name, revision=commit))
    except (OSError, HTTPError):
        cached = hub.snapshot_download(
            name, revision=commit, allow_patterns=[], local_files_only=True
        )
        return {path.relative_to(cached).as_posix() for path in Path(cached).rglob("*")}
