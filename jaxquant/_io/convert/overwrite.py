"""What `convert_checkpoint` may write over."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxquant._io.folders import INDEX, Folder, only_checkpoint
from jaxquant._io.safetensors.write import CONFIG, check_replaceable, checkpoint_files

_WEIGHTS = (".safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json")
# As many as Linux follows.
_MOST_LINKS = 40


def check_keeps_name(target: Path, source: Path) -> None:
    """A path on disk comes before a model of that name on the Hub."""
    if not os.path.lexists(source) and source.resolve().is_relative_to(target.resolve()):
        raise ValueError(
            f"`out` is {str(target)!r}, which would hide `source`, {str(source)!r}, on the Hub."
        )


def check_keeps_files(target: Path, files: Iterable[Path]) -> None:
    """The float weights could not be had back. A link or the Hub's cache may lead to them too."""
    if target.exists():
        places = {place for file in files for place in _on_the_way(file.absolute(), _MOST_LINKS)}
        if any(place.exists() and target.samefile(place) for place in places):
            raise ValueError(f"`out` is {str(target)!r}, which would replace `source`.")


def _on_the_way(path: Path, links: int) -> Iterator[Path]:
    """The file, and every folder and link without which `path` would not lead to it."""
    for place in path, *path.parents:
        yield place
        if links and place.is_symlink():
            yield from _on_the_way(place.parent.resolve() / place.readlink(), links - 1)


def check_keeps_choice(target: Path, folder: Folder, file: str, is_named: bool) -> None:
    """A new file beside `source`'s must not be what loaders take from that folder."""
    target = target.resolve()
    if not target.parent.is_dir() or not target.parent.samefile(folder.fetch(file).parent):
        return
    if is_named:
        is_hidden = target.name == "model.safetensors" and file.startswith("model")
        is_hidden &= file.endswith((INDEX, ".safetensors"))
    else:
        try:
            after = only_checkpoint(folder._replace(names={*folder.names, target.name}))
        except ValueError:
            after = None
        is_hidden = after != only_checkpoint(folder)
    if is_hidden:
        raise ValueError(
            f"`out` is {str(target)!r}, which would hide `source` from those who load its folder."
        )


def check_may_replace(target: Path, is_folder: bool, force: bool) -> None:
    if not os.path.lexists(target):
        return
    subject = f"`out` is {str(target)!r}"
    if is_folder and target.is_dir():
        names = os.listdir(target)
        if Path.cwd().is_relative_to(target.resolve()):
            raise ValueError(f"{subject}, which is or holds the working folder. Name a new folder.")
        if ".git" in names:
            raise ValueError(f"{subject}, a Git repository, whose history would be lost.")
        if names and not (CONFIG in names and any(name.endswith(_WEIGHTS) for name in names)):
            raise ValueError(
                f"{subject}, which has files but no checkpoint. Not even `force` replaces that."
            )
        check_replaceable(target, checkpoint_files(target))
    if not force:
        raise FileExistsError(f"{subject}, which exists. Pass `force=True` to replace it.")
