"""`einsum`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant._arguments.arrays import as_source
from jaxquant._interpret.call import Call
from jaxquant._interpret.fused import Fused
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.products.activations import Activations, check_activations
from jaxquant._ops.products.matmul import check_precision, check_result_dtype
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import SchemeLike


def einsum(
    subscripts: str,
    *operands: Any,
    activations: SchemeLike | None = None,
    optimize: str | bool = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Computes `jnp.einsum` of operands that may be `QArray`s, with the numerics of `matmul`.

    A `QArray` is dequantized only if it has a diagonal taken, or an axis contracted that no other
    operand has. Plain arrays go to JAX's own function.

    Args:
      subscripts: As in `jnp.einsum`, such as `"ij,jk"`.
      *operands: `QArray`s and arrays.
      activations: As in `matmul`.
      optimize, precision, preferred_element_type, out_sharding: As in `jnp.einsum`.

    Returns:
      The product, as floats.

    Example:
      >>> heads = jq.QArray.from_codes([[[1, 2]], [[3, 4]]], "int8", scale=0.5)
      >>> jq.einsum("td,hkd->thk", jnp.ones((1, 2)), heads).tolist()
      [[[1.5], [3.5]]]
    """
    checked = check_activations(activations)
    if not isinstance(subscripts, str):
        raise TypeError(f"`subscripts` must be a string such as 'ij,jk', but is {subscripts!r}.")
    options: dict[str, Any] = {"optimize": optimize, "out_sharding": out_sharding}
    if not any(isinstance(operand, QArray) for operand in operands):
        options |= {"precision": precision, "preferred_element_type": preferred_element_type}
        return jnp.einsum(subscripts, *operands, **options)
    options["precision"] = check_precision(precision)
    options["preferred_element_type"] = check_result_dtype(preferred_element_type)
    arrays = [as_source(f"operands[{i}]", operand) for i, operand in enumerate(operands)]
    return _einsum(subscripts, tuple(options.items()), checked, arrays)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _einsum(
    subscripts: str, options: Any, activations: Activations, arrays: list[Any]
) -> jax.Array:
    dtypes = {x.dtype for x in arrays if not isinstance(x, QArray)} or {q.dtype for q in arrays}
    dtype = dtypes.pop() if len(dtypes) == 1 and min(dtypes).name in FLOAT_NAMES else FLOAT32
    call = Call(
        partial(jnp.einsum, subscripts, **dict(options)), *(x.astype(dtype) for x in arrays)
    )
    return source_values(call.run(Fused(activations)))
