"""`psum`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.arrays import as_array
from jaxquant._arguments.paths import is_qarray, leaves_with_keys, path_of
from jaxquant._arguments.rounding import check_key
from jaxquant._ops.convert.arithmetic import exact_sum
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._training.gradient_schemes import without_clipping, without_float16
from jaxquant._training.nan_unless import nan_unless
from jaxquant._types.formats import Codebook
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, extents_of, refuse_trellis

_DEFAULT = Scheme("int8", block_size=128)
# Each device's chunk is a multiple of this, and a leaf too small for that is sent as it is.
_CHUNK_UNIT = 128

Axes = tuple[Hashable, ...]


def psum(
    x: Any, axis_name: Hashable, scheme: SchemeLike | None = None, *, key: jax.Array | None = None
) -> Any:
    """Sums over devices as `jax.lax.psum` does, but sends packed codes.

    Each leaf is flattened and cut into one chunk for each device. That device receives all codes
    for its chunk, adds their values in float32, and sends the sum to all, quantized again. So a
    value is rounded twice, however many devices there are.

    NaN or ±inf, in an input or a float32 sum, makes its whole chunk NaN. Leaves with under 128
    values for each device, and all but float32, float16 and bfloat16, are summed unquantized.
    Derivatives are those of `jax.lax.psum`.

    Args:
      x: A pytree of arrays, inside `shard_map`. Floats must vary over the axes.
      axis_name: A mesh axis, or a tuple of them.
      scheme: How a chunk is quantized, as a vector. The default is
        `Scheme("int8", block_size=128)`. A name gets scales that neither clip nor underflow.
      key: Makes both roundings stochastic. Each device and each leaf gets its own bits.

    Returns:
      The sums, in a tree like `x`. All devices get the same bits.

    Example:
      >>> mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
      >>> total = jax.shard_map(
      ...     lambda x: jq.psum(x, "data"), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()
      ... )
      >>> jax.jit(total)(jnp.full((2, 1024), 127.0))[0, :3].tolist()
      [254.0, 254.0, 254.0]
    """
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    scheme = _check_scheme(scheme, key)
    try:
        devices = lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"`axis_name` must name axes of an enclosing `shard_map`, but is {axis_name!r}."
        ) from None
    if key is not None:
        check_key(key)
    _check_varying(x, axes)

    def total(position: int, leaf: Any) -> jax.Array:
        leaf = jnp.asarray(as_array("x", leaf))
        if leaf.dtype.name not in FLOAT_NAMES or devices == 1:
            return lax.psum(leaf, axes)
        if leaf.size < devices * _CHUNK_UNIT:
            return _float_sum(leaf, axes)
        own_key = None if key is None else jax.random.fold_in(key, position)
        return _quantized_sum(axes, scheme, leaf, own_key)

    leaves, structure = jax.tree.flatten(x, is_leaf=is_qarray)
    return jax.tree.unflatten(structure, [total(i, leaf) for i, leaf in enumerate(leaves)])


def _check_varying(tree: Any, axes: Axes) -> None:
    """JAX has already summed a gradient that is the same on all devices."""

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    # It is empty where JAX does not keep track.
    tracked = varying(lax.axis_index(axes))
    for keys, leaf in leaves_with_keys(tree):
        is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if is_float and (same := tuple(axis for axis in axes if axis in tracked - varying(leaf))):
            raise ValueError(
                f"`x`{f' at {path_of(keys)!r}' if keys else ''} is the same on all devices along "
                f"{same}, so its sum would be a multiple of it. If it is a gradient, JAX has "
                f"summed it already: differentiate by `jax.lax.pcast(params, {same}, "
                f"to='varying')` instead. If you want the multiple, `pcast` `x` itself."
            )


def _check_scheme(given: SchemeLike | None, key: Any) -> Scheme:
    scheme = _DEFAULT if given is None else as_scheme(given)
    refuse_trellis("scheme", scheme)
    if not isinstance(given, Scheme):
        scheme = without_float16(without_clipping(scheme, is_stochastic=key is not None))
    is_vector = scheme.axis is None or (scheme.axis == -1 and scheme.block_size is not None)
    if not is_vector or scheme.batch_dims:
        raise ValueError(
            f"`scheme` must have one scale or blocks along the last axis, since leaves are "
            f"flattened, but is {scheme!r}."
        )
    if key is not None and isinstance(scheme._code_format, Codebook):
        raise ValueError(
            f"`key` must be None for a codebook, which takes the nearest entry, but `scheme` is "
            f"{scheme!r}."
        )
    return scheme


def _float_sum(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.psum(x.astype(jnp.float32), axes).astype(x.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _quantized_sum(axes: Axes, scheme: Scheme, x: jax.Array, key: Any) -> jax.Array:
    devices = lax.axis_size(axes)
    unit = math.lcm(_CHUNK_UNIT, extents_of(scheme, 1)[0] or 1)
    chunks = jnp.pad(x.ravel(), (0, -x.size % (devices * unit))).reshape(devices, -1)
    part_keys = sum_key = None
    if key is not None:
        keys = jax.random.split(jax.random.fold_in(key, lax.axis_index(axes)), devices + 1)
        part_keys, sum_key = keys[:-1], keys[-1]

    parts = jax.vmap(partial(_packed, scheme))(chunks, part_keys)
    parts = lax.all_to_all(parts, axes, split_axis=0, concat_axis=0)
    own_sum = _packed(scheme, _sum_of_rows(dequantize(parts, jnp.float32)), sum_key)
    sums = lax.all_gather(own_sum, axes, to="invarying")
    return dequantize(sums, x.dtype).ravel()[: x.size].reshape(x.shape)


@_quantized_sum.defjvp
def _quantized_sum_jvp(axes: Axes, scheme: Scheme, primals: Any, tangents: Any) -> Any:
    return _quantized_sum(axes, scheme, *primals), _float_sum(tangents[0], axes)


def _sum_of_rows(rows: jax.Array) -> jax.Array:
    """Adds the second half to the first until one row is left. XLA's order may vary."""
    while half := len(rows) // 2:
        rows = jnp.concatenate([exact_sum(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def _packed(scheme: Scheme, chunk: jax.Array, key: Any) -> QArray:
    q = quantize(chunk, scheme, rounding=None if key is None else "stochastic", key=key)
    return nan_unless(jnp.isfinite(chunk).all(), q)
