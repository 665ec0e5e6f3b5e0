"""The command's arguments, and how it ends."""

import argparse
import contextlib
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TextIO

import jax

from jaxquant._cli.commands import convert, inspect, printable, status
from jaxquant._cli.language import compare, run

_SOURCE = "a file, a folder, or a model's name on the Hugging Face Hub"
_TOKENS = "the most tokens of the text to use (default: %(default)s)"
# Messages name a function's arguments, and the command has its own words for them. A name before
# "of" or "in" is a key of a model's config.
_ARGUMENT = re.compile(r"`(\w+)(=\w*)?`(?! (of|in) )")
_OPTION = re.compile(r"-\S+")
_OPTIONS = (
    *("file", "weights", "block_size", "embeddings", "keep", "method", "force", "bits"),
    *("max_tokens", "temperature", "top_k", "top_p", "seed"),
)
_WORDS = {
    "source": "IN",
    "out": "OUT",
    **{name: f"--{name.replace('_', '-')}" for name in _OPTIONS},
}


# JAX raises the last when memory runs out.
_EXPECTED = (
    *(FloatingPointError, ImportError, MemoryError, OSError, TypeError, ValueError),
    jax.errors.JaxRuntimeError,
)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    try:
        with warnings.catch_warnings(), _tidying_up_if_terminated():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = partial(_show_warning, sys.stderr)
            options.pop("run")(**options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except _EXPECTED as error:
        raise SystemExit(f"jaxquant: {_one_line(error) or type(error).__name__}") from None


@contextlib.contextmanager
def _tidying_up_if_terminated() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, which would leave a folder's draft behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            old = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, old)
        yield


def _show_warning(stream: TextIO, message: Any, *details: Any, **more: Any) -> None:
    print(f"jaxquant: warning: {_one_line(message)}", file=stream)


def _one_line(message: Any) -> str:
    text = _ARGUMENT.sub(lambda found: _WORDS.get(found[1], found[0]), str(message))
    return printable(" ".join(text.split()))


def _token_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number of at least 2")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # Older releases of argparse give up on an optional positional at the first option.
    if len(rest) == 1 and getattr(options, "prompt", "") is None and not _OPTION.fullmatch(rest[0]):
        options.prompt = rest.pop()
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jaxquant", description="With no command, it shows versions and backends."
    )
    parser.set_defaults(run=status)
    commands = parser.add_subparsers(title="commands")

    def command(action: Any, metavar: str) -> Any:
        summary = action.__doc__ and action.__doc__.lower().rstrip(".")
        own = commands.add_parser(action.__name__, help=summary, description=action.__doc__)
        own.set_defaults(run=action)
        own.add_argument("source", metavar=metavar, help=_SOURCE)
        own.add_argument("--file", help=f"which checkpoint of {metavar}, if it holds several")
        return own.add_argument

    add = command(inspect, "PATH")
    add("--metadata", action="store_true", help="show the metadata in place of the tensors")

    add = command(convert, "IN")
    add(
        "out",
        metavar="OUT",
        help="a .gguf file, a .safetensors file for `jaxquant.load`, or else a folder in the "
        "format compressed-tensors",
    )
    add(
        "--weights",
        type=str.lower,
        metavar="SCHEME",
        help="quantize the matrices, as `quantize_model` does: a preset such as q4_k or nvfp4, a "
        "format such as int4, or a mixture such as Q4_K_M (default: change no value)",
    )
    add(
        "--block-size",
        type=int,
        metavar="N",
        help="how many weights share a scale (default: the preset's, 32 under 8 bits, else a row)",
    )
    add(
        "--embeddings",
        type=str.lower,
        metavar="SCHEME",
        help="for embeddings and the output layer: a scheme, or float to leave them (default: "
        "q8_0, but float in a folder)",
    )
    add(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERN",
        help="do not quantize the tensors whose names match, as in '*.layers.0.*'; may be repeated",
    )
    add("--bits", type=float, help="the size in bits a weight, for which each scheme is chosen")
    add(
        "--method",
        type=str.lower,
        choices=["minmax", "mse", "gptq"],
        help="how codes are chosen; gptq runs the model and loses least (default: minmax, but gptq "
        "with --bits)",
    )
    add("--data", metavar="FILE", help="a text to calibrate on (default: the model writes one)")
    add("--tokens", type=_token_count, default=16384, metavar="N", help=_TOKENS)
    add(
        "--force", action="store_true", help="replace OUT if it exists, a folder with all its files"
    )
    add("--quiet", action="store_true", help="show no progress and no summary")

    add = command(compare, "FLOAT")
    add("quantized", metavar="QUANTIZED", help="the same model, quantized")
    add("--quantized-file", metavar="FILE", help="as --file, for QUANTIZED")
    add("--data", metavar="FILE", required=True, help="a text that it was not calibrated on")
    add("--tokens", type=_token_count, default=4096, metavar="N", help=_TOKENS)

    add = command(run, "MODEL")
    add("prompt", metavar="PROMPT", nargs="?", help="a message, or a text to continue")
    add("--max-tokens", type=int, default=512, metavar="N", help="of an answer (default: 512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, no sampling)")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="or those with this probability")
    add("--seed", type=int, metavar="N", help="repeat the draws")
    add("--no-chat", dest="chat", action="store_false", help="do not apply the chat template")
    return parser
