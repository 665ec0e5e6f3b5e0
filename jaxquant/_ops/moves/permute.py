"""`q.permuted`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import as_array
from jaxquant._types.permuted import PermutedQArray, with_sources
from jaxquant._types.qarray import QArray
from jaxquant._types.transformed import check_untransformed
from jaxquant._types.with_activations import QArrayWithActivations


def permuted(q: QArray, positions: Any) -> PermutedQArray:
    check_untransformed(q)
    if isinstance(q, QArrayWithActivations):
        raise ValueError(f"{q} would lose its activations. Permute it before they are set.")
    if not q.ndim or q._permutation[-1] != q.ndim - 1:
        raise ValueError(
            f"Only the axis that is stored last can be permuted, and {q} has it elsewhere."
        )
    order, length = as_array("positions", positions), q.shape[-1]
    is_vector = order.dtype.kind in "iu" and order.shape == (length,)
    if not is_vector or not (isinstance(order, jax.Array) or _is_permutation(order)):
        raise ValueError(f"`positions` must hold each of the integers 0 to {length - 1} once.")
    return with_sources(
        q, jnp.argsort(order).astype(jnp.int32).reshape(*[1] * (q.ndim - 1), length)
    )


def _is_permutation(order: np.ndarray) -> bool:
    return np.array_equal(np.sort(order), np.arange(len(order)))
