"""What each command does. `main` calls these with the options that it has parsed."""

import importlib.metadata
import platform
import reprlib
from typing import Any

import jax
import numpy as np

import jaxquant

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel, _BRIEF.maxdict = 80, 4, 16


def status() -> None:
    print(f"jaxquant {jaxquant.__version__}")
    for package in ("jax", "jaxlib", "numpy", "ml_dtypes"):
        print(f"{package} {importlib.metadata.version(package)}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"JAX devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"\n{jaxquant.describe_backends()}")


def inspect(source: str, file: str | None, metadata: bool) -> None:
    """Lists a checkpoint's tensors, with their schemes and sizes."""
    checkpoint = jaxquant.load_checkpoint(source, file=file)
    if not metadata:
        print(checkpoint.summary(tensors=True))
        return
    for key, value in checkpoint.metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        is_cut = isinstance(value, list) and len(value) > _BRIEF.maxlist
        count = f" ({len(value):,} items)" if is_cut else ""
        print(f"{printable(key)} = {_BRIEF.repr(value)}{count}")


def convert(source: str, out: str, quiet: bool, **options: Any) -> None:
    """Quantizes a float checkpoint, or puts a checkpoint into another container."""
    written = jaxquant.convert_checkpoint(source, out, verbose=not quiet, **options)
    if not quiet:
        print(f"Wrote {out}:\n{written.summary()}")


def printable(text: str) -> str:
    """A control character in a file's text could command the terminal."""
    return text if text.isprintable() else repr(text)
