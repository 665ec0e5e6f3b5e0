"""Runs the notebooks, and fails if a cell does. It needs `jaxquant[notebooks]`."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
SECONDS_A_CELL = 900
SLOW = ("accuracy",)  # Ten minutes or so.


def execute(notebook: nbformat.NotebookNode) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Over TCP, the default, the kernel warns that its messages are not encrypted.
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        NotebookClient(
            notebook,
            config=Config(KernelManager=Config(sockets)),
            timeout=SECONDS_A_CELL,
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": str(FOLDER)}},
        ).execute()


def drop_stderr(notebook: nbformat.NotebookNode) -> None:
    """Warnings and progress bars hold local paths, so they go to the terminal and not the file."""
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("name") == "stderr":
                print(output.text, file=sys.stderr)
                cell.outputs.remove(output)


def run(path: Path, *, save: bool) -> str | None:
    """Runs one notebook, and says what went wrong, if anything did."""
    notebook = nbformat.read(path, as_version=4)
    try:
        execute(notebook)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        return str(error)
    if save:
        drop_stderr(notebook)
        nbformat.write(notebook, path)
    return None


def main() -> int:
    notebooks = {path.stem: path for path in sorted(FOLDER.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(notebooks)} (default: the quick)"
    )
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    arguments = parser.parse_args()
    quick = [name for name in notebooks if name not in SLOW]
    names = [Path(name).stem for name in arguments.names] or quick
    if unknown := [name for name in names if name not in notebooks]:
        parser.error(f"there is no notebook {unknown[0]!r}; the choices are {', '.join(notebooks)}")

    failed = False
    for name in names:
        print(f"{name} ...", end=" ", flush=True)
        start = time.monotonic()
        problem = run(notebooks[name], save=arguments.save)
        print(f"failed\n{problem}" if problem else f"ok, {time.monotonic() - start:.0f} s")
        failed |= problem is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
