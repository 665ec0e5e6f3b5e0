"""Imports of the packages that only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, user: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "a package").partition(".")[0]
        raise ModuleNotFoundError(
            f"{user} needs {package}, which is part of the extra jaxquant[{extra}]. "
            f"Run `pip install {package}`.",
            name=error.name,
        ) from error
