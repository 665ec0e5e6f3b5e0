"""A layer's three products, each on operands that are quantized for it."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.products.contraction import Axes
from jaxquant._ops.products.operands import multiplies_in_bfloat16
from jaxquant._training.geometry import Geometry
from jaxquant._training.matmul import matmul
from jaxquant._training.operands import Matrices, Rounded, restored, rounded
from jaxquant._training.recipe import Operand
from jaxquant._training.tally import over_shards_and_examples, vote
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray


class Layer(NamedTuple):
    product: Geometry
    operands: tuple[Operand, ...]  # All six, in the order of a `Recipe`.
    # Of the input, the weight and the result.
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def axes(self) -> tuple[Axes, ...]:
        """Those of each operand, in its own product."""
        (x, w, y), window = self.product[:3], self.product.window
        return (
            x,
            w._replace(contracting=window + w.contracting),
            y,
            Axes(w.batch, w.contracting, window + w.free),
            x.other_way,
            y.other_way,
        )


class Extras(NamedTuple):
    keys: jax.Array | None  # One for each operand.
    others: tuple[jax.Array, ...]  # The primitive's other operands.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_low_precision(
    layer: Layer, x: jax.Array, w: jax.Array, history: jax.Array | None, extras: Extras
) -> jax.Array:
    """The cotangent of `history`, (6, window), has the votes for this step's maxima."""
    return _forward_pass(layer, x, w, history, extras)[0]


def _forward(layer: Layer, x: jax.Array, w: jax.Array, history: Any, extras: Extras) -> Any:
    return _forward_pass(layer, _first_order(x), _first_order(w), history, extras)


def _forward_pass(layer: Layer, x: jax.Array, w: jax.Array, history: Any, extras: Extras) -> Any:
    round_as = partial(_rounded, layer, history, extras)
    a, b, flag = round_as(0, x), round_as(1, w), _nan_if_nonfinite(x) + _nan_if_nonfinite(w)
    y = _multiplied(layer, 0, a.matrices, _flagged(b.matrices, flag), extras)
    kept = (a.amax, b.amax), round_as(3, w), round_as(4, x), flag, history, extras
    return y.astype(layer.dtypes[2]), kept


def _backward(layer: Layer, kept: Any, dy: jax.Array) -> Any:
    (maxima, w, x, flag, history, extras), dy = kept, _first_order(dy)
    for_x, for_w = (_rounded(layer, history, extras, index, dy) for index in (2, 5))
    flag += _nan_if_nonfinite(dy)
    dx = _multiplied(layer, 1, for_x.matrices, _flagged(w.matrices, flag), extras)
    dw = _multiplied(layer, 2, _flagged(x.matrices, flag), for_w.matrices, extras)
    if history is not None:
        seen = [*maxima, for_x.amax, w.amax, x.amax, for_w.amax]
        newest = jnp.stack([np.float32(0) if amax is None else amax for amax in seen])
        history = jax.vmap(vote)(over_shards_and_examples(newest, history), history)
    return dx.astype(layer.dtypes[0]), dw.astype(layer.dtypes[1]), history, None


_in_low_precision.defvjp(_forward, _backward)
in_low_precision = jax.jit(_in_low_precision, static_argnums=0)


def _rounded(layer: Layer, history: Any, extras: Extras, index: int, x: jax.Array) -> Rounded:
    key, past = (None if each is None else each[index] for each in (extras.keys, history))
    return rounded(x, layer.axes[index], layer.operands[index], key, past)


def _nan_if_nonfinite(x: jax.Array) -> jax.Array:
    """Otherwise 0. Codes would hide an overflow from loss scaling."""
    return x.sum(dtype=jnp.float32) * 0


def _flagged(matrices: Matrices, flag: jax.Array) -> Matrices:
    """All NaN if `flag` is. As it waits for `flag`, XLA cannot decode it early and keep floats."""
    if not isinstance(matrices, QArray):
        return matrices.astype(jnp.float32) + flag
    factor = 1 if matrices.tensor_scale is None else matrices.tensor_scale
    return dataclasses.replace(matrices, tensor_scale=factor + flag.reshape(1, 1, 1))


def _multiplied(layer: Layer, which: int, a: Matrices, b: Matrices, extras: Extras) -> jax.Array:
    """The result, the input's gradient or the weight's, by `which`."""
    product, (x_shape, w_shape, y_shape) = layer.product, layer.shapes
    in_bfloat16 = multiplies_in_bfloat16(product.precision, *layer.dtypes[:2])
    if product.primitive is None:
        results = (y_shape, product.y), (x_shape, product.x), (w_shape, product.w.other_way)
        shape, axes = results[which]
        # The operands change places where that saves transposing the result.
        if axes.sums_rows:
            a, b, axes = b, a, axes.other_way
        return restored(matmul(a, b, product.precision, in_bfloat16), shape, axes)

    shapes = [(x_shape, w_shape), (y_shape, w_shape), (x_shape, y_shape)][which]
    dtype = jnp.bfloat16 if in_bfloat16 and layer.dtypes[2] == jnp.bfloat16 else jnp.float32
    left, right = (
        each.astype(dtype) for each in map(restored, (a, b), shapes, layer.axes[2 * which :])
    )
    if which == 0:
        return product.bind(left, right, *extras.others)
    if which == 1:
        return _transposed(lambda x: product.bind(x, right, *extras.others), x_shape, left)
    return _transposed(lambda w: product.bind(left, w, *extras.others), w_shape, right)


def _transposed(linear: Any, shape: Shape, dy: jax.Array) -> jax.Array:
    return jax.linear_transpose(linear, jnp.zeros_like(dy, shape=shape))(dy)[0]


@jax.custom_jvp
def _first_order(x: Any) -> Any:
    return x


@_first_order.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "`fake_quantized` has no second derivative, as its gradient is made of codes. "
        "`fake_quantize` has derivatives of any order."
    )
