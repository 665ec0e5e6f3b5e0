"""Attention for a caller that has a way of its own where no kernel serves."""

from typing import Any

import jax

from jaxquant._backends.dispatch import backend_name, run
from jaxquant._ops.attention.attend import plan_attention
from jaxquant._types.declined import DeclinedError


def attend_on_kernel(*arguments: Any, **options: Any) -> tuple[jax.Array, str]:
    """The output, and the backend's name. It takes what `plan_attention` does."""
    planned = plan_attention(*arguments, **options)
    if (backend := backend_name(*planned)) == "jax":
        raise DeclinedError("no kernel serves it here")
    return run(*planned)[0], backend
