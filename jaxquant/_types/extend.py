"""Lets a higher layer give methods to a class of this one, as JAX does for `Array`."""

from collections.abc import Callable
from types import FunctionType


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
