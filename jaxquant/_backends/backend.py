"""What a backend of kernels provides, and how it declines a call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxquant._backends.plans.plan import Plan

# Runs another plan on its operands, under the caller's choice of backend.
Run = Callable[[Any, Any], Sequence[Any]]


class NoKernelError(Exception):
    """No kernel serves a call. The message says why."""


class Call(NamedTuple):
    """One call of a plan, in a program that is being lowered."""

    plan: Plan[Any]
    operands: Any  # Their shapes and dtypes.
    run: Run
    strict: bool = False
    is_exported: bool = False


class CustomCall(NamedTuple):
    """An FFI handler that takes the call's arrays as they are, whatever their shapes."""

    target: str
    attributes: dict[str, Any]


# A function takes the operands. It may depend on their shapes, so it is traced for each shard.
Code = CustomCall | Callable[[Any], Sequence[Any]]


class Backend(Protocol):
    """The kernels for one platform. They need know nothing of sharding, `vmap` or derivatives."""

    @property
    def platform(self) -> str:
        """JAX's name for it, such as "cpu" or "cuda"."""

    @property
    def name(self) -> str:
        """What the log and `explain` show."""

    def code(self, call: Call) -> Code:
        """Looks up the code for one device's arrays. Raises `NoKernelError` to decline."""
