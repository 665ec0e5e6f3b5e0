"""An optimizer's moment in 8 bits. Checkpoints hold this layout.

Each block of 64 values along one axis has a grid: a run of neighbouring floats with a short
mantissa, which ends at `top`. A block's entry in `grids` is

     15   14      13..11          10..3            2..0
    | 0 | signed | mantissa bits | top's exponent | top's mantissa |

Code 0 is zero and 255 is NaN. The others count up the grid, and in a signed one odd is negative:

    unsigned    1: smallest                 ...                254: top
    signed      1: -smallest   2: smallest  ...   253: -top    254: top

A `QArray` cannot hold this, as its format is the same for all blocks.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import sharding_for, spec_of, with_automatic_axes

BLOCK = 64
_TOP_CODE, _NAN_CODE = 254, 255
_FEWEST_BITS, _MOST_BITS = 3, 7  # Of a grid's mantissa.
_FLOAT32_BITS = 23
_TOP_SHIFT = _FLOAT32_BITS - _FEWEST_BITS
_MAGNITUDE, _INF, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fraction, times 2^32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moment:
    """What `compress_state` stores in place of an array.

    Attributes:
      codes: uint8, in the array's shape. If Flax had the array in a box, they are in that box.
      grids: uint16, one for each block.
      age: How often it has been rounded, as uint32.
      dtype: The name of the array's dtype.
    """

    codes: Any
    grids: jax.Array
    age: jax.Array
    dtype: str = dataclasses.field(metadata={"static": True})

    @staticmethod
    def start(values: Any) -> "Moment":
        (x,) = jax.tree.leaves(values)
        # Under `jit`, XLA would fold the encoding of constants, at seconds for a million values.
        zero = lax.optimization_barrier(jnp.zeros((), x.dtype))
        values = jax.tree.map(lambda x: jnp.where(zero == 0, x, zero), values)
        return _stored(values, _block_axis(x.shape), jnp.zeros((), jnp.uint32), 0)

    def replaced(self, values: Any, stream: int) -> "Moment":
        """The next step's moment. Each `stream` has its own dither."""
        (codes,) = jax.tree.leaves(self.codes)
        return _stored(values, _stored_axis(codes, self.grids), self.age + 1, stream)

    def dequantize(self) -> Any:
        """Decodes the moment.

        Returns:
          The array that it stands for, in its Flax box if it had one.
        """
        return jax.tree.map(lambda codes: _decode(codes, self.grids, self.dtype), self.codes)


def is_moment(node: Any) -> bool:
    return isinstance(node, Moment)


def _block_axis(shape: tuple[int, ...]) -> int:
    """The last axis of whole blocks, or else the last of 32 values or more, or else the longest."""
    ranks = [(length % BLOCK == 0, min(length, BLOCK // 2), i) for i, length in enumerate(shape)]
    return max(ranks)[-1]


def _stored_axis(codes: jax.Array, grids: jax.Array) -> int:
    differing = [axis for axis in range(codes.ndim) if codes.shape[axis] != grids.shape[axis]]
    return differing[0] if differing else codes.ndim - 1


def _stored(values: Any, axis: int, age: jax.Array, stream: int) -> Moment:
    (x,), box = jax.tree.flatten(values)
    codes, grids = _encode(x, age, jnp.uint32(stream), axis)
    return Moment(jax.tree.unflatten(box, [codes]), grids, age, x.dtype.name)


@partial(jax.jit, static_argnums=3)
def _encode(x: jax.Array, age: jax.Array, stream: jax.Array, axis: int) -> Any:
    def encode(x: jax.Array, age: jax.Array, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        bits = _bits(x.astype(jnp.float32))
        grids = jnp.concatenate([_grids_for(part, axis + 1) for part in _blocks(bits, axis)], axis)
        return _by_block(_codes, axis, grids, bits, _dither(x.shape, age, stream)), grids

    if (sharding := sharding_for(spec_of(x), x)) is None:
        return encode(x, age, stream)
    # Explicit sharding refuses shards that cut a block.
    spec = list(spec_of(x))
    if sharding.shard_shape(x.shape)[axis] % BLOCK:
        spec[axis] = None
    return with_automatic_axes(encode, (sharding, sharding_for(spec, x)), x, age, stream)


@partial(jax.jit, static_argnums=2)
def _decode(codes: jax.Array, grids: jax.Array, dtype: str) -> jax.Array:
    def decode(codes: jax.Array, grids: jax.Array) -> jax.Array:
        return _by_block(_values, _stored_axis(codes, grids), grids, codes).astype(dtype)

    return with_automatic_axes(decode, sharding_for(spec_of(codes), codes), codes, grids)


def _grids_for(bits: jax.Array, axis: int) -> jax.Array:
    """For each block, the finest grid that spans its finite values other than 0."""
    magnitude = bits & _MAGNITUDE
    counts = (magnitude > 0) & (magnitude < _INF)
    # One reduction fuses with the optimizer's arithmetic. For a kernel, XLA would first write
    # every moment out in float32, which takes the memory that was saved.
    lowest, largest = lax.reduce(
        (jnp.where(counts, bits, _INF), jnp.where(counts, magnitude, 0)),
        (np.int32(_INF), np.int32(0)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        (axis,),
    )
    signed = (lowest < 0).astype(jnp.int32)
    top = jnp.minimum(-(-largest >> _TOP_SHIFT), (_INF >> _TOP_SHIFT) - 1)
    # Values of both signs may lie as near to 0 as they like.
    span = (top << _TOP_SHIFT) - jnp.maximum(lowest, 0)
    mantissa_bits = _FEWEST_BITS + sum(
        (span <= ((_TOP_CODE >> signed) - 1) << (_FLOAT32_BITS - bits)).astype(jnp.int32)
        for bits in range(_FEWEST_BITS + 1, _MOST_BITS + 1)
    )
    grids = signed << 14 | mantissa_bits << 11 | top
    # By 1. XLA would choose the grid again for each value, but it repeats no division.
    return lax.div(grids, jnp.minimum(grids, 1)).astype(jnp.uint16)


def _unpack(grids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`signed`, `shift` and `top`. The nth magnitude below has the bits `top - (n << shift)`."""
    grids = grids.astype(jnp.int32)
    return grids >> 14, _FLOAT32_BITS - (grids >> 11 & 7), (grids & 0x7FF) << _TOP_SHIFT


def _codes(grids: jax.Array, bits: jax.Array, dither: jax.Array) -> jax.Array:
    signed, shift, top = _unpack(grids)
    magnitude = bits & _MAGNITUDE
    steps = (magnitude - top + lax.shift_right_logical(dither, 32 - shift)) >> shift
    codes = _TOP_CODE + (jnp.minimum(steps, 0) << signed) - (bits >> 31 & signed)
    # Below the grid, a second moment goes up and a first one to 0. Either shortens the step.
    codes = jnp.maximum(codes, 1 - signed)
    codes = jnp.where(magnitude == 0, 0, jnp.where(magnitude >= _INF, _NAN_CODE, codes))
    return codes.astype(jnp.uint8)


def _values(grids: jax.Array, codes: jax.Array) -> jax.Array:
    signed, shift, top = _unpack(grids)
    codes = codes.astype(jnp.int32)
    bits = top - ((_TOP_CODE - codes) >> signed << shift) | (codes & signed) << 31
    bits = jnp.where(codes == 0, 0, jnp.where(codes == _NAN_CODE, _NAN, bits))
    return lax.bitcast_convert_type(bits, jnp.float32)


def _dither(shape: tuple[int, ...], age: jax.Array, stream: jax.Array) -> jax.Array:
    """32 bits for each value: a hash of its place, which advances by the golden ratio at each step.

    That covers the range more evenly than random draws, under which a slow decay strays twice as
    far. It is not quite unbiased: on the coarsest grid, such a decay is up to a tenth too fast.
    """
    word = stream * _GOLDEN_RATIO
    for axis, length in enumerate(shape):
        word = word * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    for factor in 0x85EBCA6B, 0xC2B2AE35:  # Those of MurmurHash3.
        word = (word ^ word >> 15) * np.uint32(factor)
    return _bits(word + age * _GOLDEN_RATIO)


def _blocks(x: jax.Array, axis: int) -> list[jax.Array]:
    """The whole blocks, and then any short one, each with `axis` split in two.

    The other axes are not reshaped, so their shards stay where they are. Padding would not fuse.
    """
    count, rest = divmod(x.shape[axis], BLOCK)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    whole = lax.slice_in_dim(x, 0, count * BLOCK, axis=axis).reshape(*before, count, BLOCK, *after)
    short = lax.slice_in_dim(x, count * BLOCK, None, axis=axis).reshape(*before, 1, rest, *after)
    return [part for part in (whole, short) if part.size]


def _by_block(function: Any, axis: int, grids: jax.Array, *arrays: jax.Array) -> jax.Array:
    """An elementwise `function` of each value's grid and of the arrays."""
    shape = arrays[0].shape
    if shape[axis] % BLOCK:
        spread = lax.slice_in_dim(jnp.repeat(grids, BLOCK, axis), 0, shape[axis], axis=axis)
        return function(spread, *arrays)
    blocks = [_blocks(array, axis)[0] for array in arrays]
    return function(jnp.expand_dims(grids, axis + 1), *blocks).reshape(shape)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)
