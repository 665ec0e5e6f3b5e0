"""What each command does. `main` calls these with the options that it has parsed."""

import contextlib
import importlib.metadata
import io
import platform
import reprlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant
from jaxquant._cli.language import calibrated
from jaxquant._cli.texts import read_text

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


def convert(
    source: str,
    out: str,
    bits: float | None,
    data: str | None,
    tokens: int,
    quiet: bool,
    **options: Any,
) -> None:
    """Quantizes a float checkpoint, or puts a checkpoint into another container."""
    method = options["method"]
    if data is not None and bits is None and method not in ("mse", "gptq"):
        raise ValueError("--data is for --bits, --method gptq and --method mse.")
    text = None if data is None else read_text(data)
    progress = Path(f"{Path(out).expanduser()}.progress")
    fit = partial(calibrated, source, options["file"], text, tokens, progress)
    if bits is not None:
        if any(options[name] for name in ("weights", "block_size", "embeddings", "keep")):
            raise ValueError(
                "--bits chooses every scheme, so it takes no --weights, --block-size, --embeddings "
                "or --keep."
            )
        options["method"] = None
        options["weights"] = lambda floats, target: fit(
            floats, bits=bits, method=method or "gptq", target=target
        )
    elif method == "gptq" or data is not None:
        options["method"] = lambda floats, schemes: fit(floats, weights=schemes, method=method)
    # `quantize_model` always shows its progress. `main` shows warnings by another way.
    with contextlib.redirect_stderr(io.StringIO()) if quiet else contextlib.nullcontext():
        written = jaxquant.convert_checkpoint(source, out, verbose=not quiet, **options)
    if not quiet:
        print(f"Wrote {out}:\n{written.summary()}")


def printable(text: str) -> str:
    """A control character in a file's text could command the terminal."""
    return text if text.isprintable() else repr(text)
