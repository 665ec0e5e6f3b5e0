"""Lets higher layers complete a class: with methods, as JAX does for `Array`, and a public name."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def extends(target: type) -> Callable[[type], type]:
    """A class decorator, which moves the methods and properties of its class to `target`.

    Declare them in `target` too, under `if TYPE_CHECKING:`, so that type checkers know them.
    """

    def install(methods: type) -> type:
        for name, member in vars(methods).items():
            if isinstance(member, FunctionType):
                member.__qualname__ = f"{target.__name__}.{name}"
            if isinstance(member, FunctionType | property | staticmethod):
                setattr(target, name, member)
        return target

    return install


def publish(package: dict[str, Any]) -> None:
    """Makes a package the module of the classes in its namespace, so that pickles name it."""
    for value in package.values():
        if isinstance(value, type):
            value.__module__ = package["__name__"]
