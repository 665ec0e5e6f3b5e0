"""A convolution of checked operands, as a product of patches and a matrix for each group."""

import dataclasses
import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import as_varying_as, split_leaves
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.epilogue import Epilogue, EpilogueOperands, EpiloguePlan
from jaxquant._backends.plans.products import NO_PARAMS, ConvolutionPlan, ProductOperands, Window
from jaxquant._backends.xla.precision import convolution_dtype
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.moves.reshape import reshapes_in_place
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._ops.products.activations import (
    Activations,
    ForRows,
    InputBlocks,
    Rule,
    rounded_input,
    with_activations,
    without_integer_kernel,
)
from jaxquant._ops.products.carried import split_activations
from jaxquant._ops.products.contract import Operand
from jaxquant._ops.products.contraction import Axes, as_matrices, axes_from
from jaxquant._ops.products.explicit import automatically
from jaxquant._ops.products.inputs import reshaped, spans_rows
from jaxquant._ops.products.operands import (
    contracting_block,
    float_values,
    has_integer_steps,
    per_block,
    weight_operands,
)
from jaxquant._ops.products.planning import Route, Routed, can_sum_integers
from jaxquant._ops.products.unfused import copying, dequantizing, input_dtype
from jaxquant._types.groups import align_extents
from jaxquant._types.levels import integer_levels
from jaxquant._types.model_schemes import activation_scheme
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of

# A depthwise convolution gives each output a copy of its channel. With more, groups are faster.
_MOST_REPEATS = 8
# With fewer in a group, the sums that share a pixel's scale are too short to gain from integers.
_FEWEST_NARROWED_CHANNELS = 32


class Convolution(NamedTuple):
    """The parameters of JAX's primitive, and the result's dtype."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    dtype: np.dtype
    out_sharding: Any = None


@partial(jax.jit, static_argnums=2)
def convolve(
    x: Operand,
    q: Operand,
    how: Convolution,
    activations: Activations,
    epilogue: Epilogue | None = None,
) -> Routed:
    """With an `epilogue`, the result is what `Epilogue.after` gives, with no derivative."""
    _, inputs, *taps = how.dimension_numbers.rhs_spec
    if isinstance(q, QArray):
        q, activations = split_activations(q, (*taps, inputs), activations)
    rule = activations.rule
    if isinstance(rule, ForRows) and rule.scheme.axis == 0:
        # That is the axis of the images, and a scale for each is the fastest kind.
        activations = dataclasses.replace(activations, rule=(rule := rule.scheme))
    if rule is None or isinstance(x, QArray):
        return _on_any_mesh(how, False, x, q, epilogue)
    if _suits_channels_last(rule, x, how):
        x, how = _with_channels_last(x, how)
    if rule == "int8":
        activations = dataclasses.replace(activations, rule=int8_for_pixels(q.shape[inputs]))
    images, channels, *spatial = how.dimension_numbers.lhs_spec
    axes = axes_from((), [channels], x.ndim)
    if isinstance(rule, Scheme) and spans_rows(rule, x, axes):
        # A scale for each pixel, to carry NaN, would cut a result's one integer sum into parts.
        axes = Axes((), (images,), (*spatial, channels))

    def product(blocks: InputBlocks | None, x: Operand, q: Operand) -> Routed:
        x = without_integer_kernel(x, axes, blocks)
        return _on_any_mesh(how, rule == "int8", x, q, epilogue)

    if epilogue:
        return product(*rounded_input(x, axes, activations), q)
    return with_activations(product, x, axes, q, activations)


def int8_for_pixels(group_channels: int) -> Scheme | None:
    """What the name "int8" means for a convolution's (pixels, channels). None keeps floats.

    A block is a whole group of channels. Blocks of 32 would take half as long again.
    """
    if group_channels < _FEWEST_NARROWED_CHANNELS:
        return None
    return dataclasses.replace(activation_scheme("int8"), block_size=group_channels)


def _suits_channels_last(rule: Rule, x: jax.Array, how: Convolution) -> bool:
    if not isinstance(rule, Scheme):
        return True
    images, channels, *spatial = how.dimension_numbers.lhs_spec
    extents = align_extents(extents_of(rule, x.ndim), x.ndim)
    return tuple(extents[axis] for axis in (images, *spatial, channels)) == extents


def _with_channels_last(x: jax.Array, how: Convolution) -> tuple[jax.Array, Convolution]:
    """Before `x` is quantized, XLA can cancel this against the transposition of the last result."""
    images, channels, *spatial = how.dimension_numbers.lhs_spec
    numbers = how.dimension_numbers._replace(lhs_spec=(0, x.ndim - 1, *range(1, x.ndim - 1)))
    return x.transpose(images, *spatial, channels), how._replace(dimension_numbers=numbers)


def _on_any_mesh(
    how: Convolution, may_round: bool, x: Operand, q: Operand, epilogue: Epilogue | None
) -> Routed:
    if how.out_sharding is None and not split_leaves(x, q):
        return _convolve(how, may_round, x, q, epilogue)
    fused = partial(_convolve, how._replace(out_sharding=None), may_round)
    return _finished(automatically("convolution", fused, partial(_dense, how), x, q), epilogue)


def _finished(routed: Routed, epilogue: Epilogue | None) -> tuple[Any, Route]:
    return (epilogue.after(run, routed[0]), routed[1]) if epilogue else routed


def _convolve(
    how: Convolution, may_round: bool, x: Operand, q: Operand, epilogue: Epilogue | None = None
) -> Routed:
    """`may_round` says whether a codebook may be rounded to int8 levels."""
    (images, channels, *spatial), (outputs, inputs, *taps), result_axes = how.dimension_numbers
    multiplier = q.shape[outputs] // how.feature_group_count
    depthwise = how.feature_group_count > 1 == q.shape[inputs] and multiplier <= _MOST_REPEATS
    groups = 1 if depthwise else how.feature_group_count
    found = _filter_matrices(how, q, groups)
    if isinstance(found, str):
        return _finished(dequantizing("convolution", found, partial(_dense, how, x, q)), epilogue)
    filters, axes, is_copy = found

    def fused(x: Operand) -> tuple[Any, Route]:
        windows = tuple(map(Window, [q.shape[axis] for axis in taps], *how[:4]))
        weights: Any = as_matrices(filters, axes)
        plan = ConvolutionPlan(
            weights, how.dtype, how.precision, windows=windows, depthwise=depthwise
        )
        x = _by_groups(x.transpose(images, *spatial, channels), groups)
        if depthwise and multiplier > 1:
            x = source_values(x).repeat(multiplier, axis=-1)
        plan, *given = _with_inputs(plan, x, may_round, filters, axes)
        pixels, x_params = jax.tree.map(lambda leaf: as_varying_as(leaf, q), given)
        operands = ProductOperands(pixels, x_params, *weight_operands(filters))
        route = Route.of(plan, operands)
        if epilogue and groups == 1:
            return run(EpiloguePlan(plan), EpilogueOperands(epilogue, operands)), route
        (y,) = run(plan, operands)
        if groups > 1:
            y = jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], q.shape[outputs])
        y = jnp.moveaxis(y, (0, -1, *range(1, y.ndim - 1)), result_axes)
        return _finished((y, route), epilogue)

    if is_copy:
        return copying(
            "the channels are not stored after the window, in whole bytes", partial(fused, x)
        )
    return fused(x)


def _filter_matrices(how: Convolution, q: Operand, groups: int) -> tuple[QArray, Axes, bool] | str:
    """The filters as a matrix for each group, and whether that is a copy. Or why they form none."""
    outputs, inputs, *taps = how.dimension_numbers.rhs_spec
    if not isinstance(q, QArray) or how.batch_group_count > 1 or not taps or not q.size:
        return "it has batch groups or no window, or its filters are no QArray"
    if q._input.transform:
        return f"its filters are {q._input.transform}"
    q, batch = q.transpose(outputs, *taps, inputs), [0] if groups > 1 else []
    leading = (groups, q.shape[0] // groups) if batch else q.shape[:1]
    shapes = (*leading, *q.shape[1:]), (*leading, math.prod(q.shape[1:]))
    copies = [False] if q._layout.scheme._is_trellis else [False, True]
    for is_copy, shape in itertools.product(copies, shapes):
        if is_copy or reshapes_in_place(q, shape):
            filters = reshaped(stored_as(q, range(q.ndim)) if is_copy else q, shape)
            axes = axes_from(batch, range(len(leading), len(shape)), len(shape))
            if isinstance(filters, QArray) and as_matrices(filters, axes):
                return filters, axes, is_copy
    return "its filters' blocks or words are cut by its groups or its window"


def _by_groups(x: Operand, groups: int) -> Operand:
    """(groups, images, *spatial, channels), if there are several."""
    if groups == 1:
        return x
    split = reshaped(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return split.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)


def _with_inputs(
    plan: ConvolutionPlan, x: Operand, may_round: bool, q: QArray, axes: Axes
) -> tuple[ConvolutionPlan, jax.Array, QParams]:
    """The plan for sums in integers if it can be, and the inputs as it takes them."""
    levels = integer_levels(q._layout.format, may_round=may_round)
    if isinstance(x, QArray) and has_integer_steps(x, bits=8) and not plan.depthwise:
        block, params = _integer_parameters(x, plan.windows)
        if params and can_sum_integers(q, axes, levels, block):
            return dataclasses.replace(plan, block=block, levels=levels), x.codes, params
    return plan, float_values(x), NO_PARAMS


def _integer_parameters(x: QArray, windows: tuple[Window, ...]) -> tuple[int, QParams | None]:
    """How much of K shares them, and the parameters of each image or of each pixel's blocks."""
    channels, first = x.shape[-1], x.ndim - 1 - len(windows)
    whole_images = axes_from((), range(first, x.ndim), x.ndim)
    # An image is padded with its zero point, which must be a code for that.
    can_pad = x.zero_point is None or x.zero_point.dtype == x.codes.dtype
    if can_pad and contracting_block(x, whole_images) is None:
        params = per_block(x, whole_images, 1)
        spatial = range(first, x.ndim - 1)
        k = channels * math.prod(window.size for window in windows)
        return k, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, spatial), params)
    pixels = axes_from((), [x.ndim - 1], x.ndim)
    block = contracting_block(x, pixels) or channels
    return block, None if channels % block else per_block(x, pixels, channels // block)


def _dense(how: Convolution, x: Operand, q: Operand) -> jax.Array:
    dtype = convolution_dtype(how.precision, input_dtype(x, q, how.dtype), how.dtype)
    options = {name: value for name, value in how._asdict().items() if name != "dtype"}
    x, w = (source_values(side).astype(dtype) for side in (x, q))
    return lax.conv_general_dilated(x, w, **options).astype(how.dtype)
