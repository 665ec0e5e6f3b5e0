"""Products and convolutions, which take a weight as it is stored."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.rules.inputs import observed, show_convolution, show_product, show_ragged
from jaxquant._interpret.rules.rotations import check_not_rotated, in_stored_basis
from jaxquant._interpret.rules.tables import from_table
from jaxquant._interpret.weight import Value, Weight
from jaxquant._ops.products.activations import Activations
from jaxquant._ops.products.carried import split_activations
from jaxquant._ops.products.contract import Contraction, Operand, contract
from jaxquant._ops.products.contraction import Axes, axes_from
from jaxquant._ops.products.convolve import Convolution, convolve
from jaxquant._ops.products.low_rank import ragged_times_low_rank, times_low_rank
from jaxquant._ops.products.operands import has_integer_codes, has_integer_steps
from jaxquant._ops.products.ragged_dot import contract_ragged
from jaxquant._ops.products.route import Route
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.with_activations import QArrayWithActivations, without_activations

_AS_INPUT = "it meets another QArray, and no kernel multiplies the two in integers"


@rule("dot_general")
def _dot_general(
    site: Site,
    a: Any,
    b: Any,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any = None,
) -> jax.Array:
    summed, batch = dimension_numbers
    a_axes, b_axes = map(axes_from, batch, summed, (jnp.ndim(a), jnp.ndim(b)))
    how = Contraction(a_axes, b_axes, _result_dtype(site), precision or "default", out_sharding)
    # Of two weights, the smaller is the input.
    is_left = isinstance(a, Weight) and not (isinstance(b, Weight) and b.size >= a.size)
    (w, w_axes), (x, x_axes) = ((a, a_axes), (b, b_axes))[:: 1 if is_left else -1]
    if site.interpreter.settings.observe:
        return observed(site, partial(show_product, x, x_axes, w, w_axes), a, b)
    x = _input(site, x, w)
    added = _times_adapter(x, x_axes, w, w_axes, how)
    x, w = in_stored_basis(x, x_axes, w, w_axes)
    a, b = (w, x) if is_left else (x, w)
    activations = _activations(site, x, w, w_axes.summed, 0 if is_left else 1)
    if picks := from_table(_operand(x), w, how._replace(a_axes=x_axes, b_axes=w_axes), activations):
        y, route = _in_order(picks[0], x_axes, is_left), picks[1]
    else:
        y, route = contract(_operand(a), _operand(b), how, activations)
    _report(site, route, x, w, w_axes.summed, w_axes.free)
    return y if added is None else y + _in_order(added, x_axes, is_left).astype(y.dtype)


@rule("ragged_dot_general")
def _ragged_dot(
    site: Site,
    x: Any,
    w: Any,
    sizes: Any,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any = None,
) -> jax.Array:
    numbers = ragged_dot_dimension_numbers
    (x_summed, w_summed), (batch, _) = numbers.dot_dimension_numbers
    x_axes = axes_from(numbers.lhs_ragged_dimensions, x_summed, x.ndim)
    w_axes = axes_from(numbers.rhs_group_dimensions, w_summed, w.ndim)
    if not isinstance(w, Weight) or batch or x_axes.free or not w_axes.batch or not sizes.size:
        raise DeclinedError("it is not a stack of matrices that groups of rows meet")
    check_not_rotated(w)
    how = Contraction(x_axes, w_axes, _result_dtype(site), precision or "default", out_sharding)
    if site.interpreter.settings.observe:
        return observed(site, partial(show_ragged, x, x_axes, w, w_axes, sizes), x, w, sizes)
    x = _input(site, x, w)
    activations = _activations(site, x, w, w_axes.summed)
    y, route = contract_ragged(_operand(x), _operand(w), sizes, how, activations)
    if adapter := w.own_adapter:
        y += ragged_times_low_rank(x, x_axes, adapter, w_axes, sizes, precision).astype(y.dtype)
    _report(site, route, x, w, w_axes.summed, w_axes.free)
    return y


@rule("conv_general_dilated")
def _convolution(
    site: Site,
    x: Any,
    w: Any,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any = None,
) -> jax.Array:
    if not isinstance(w, Weight):
        raise DeclinedError("it is convolved with float filters")
    check_not_rotated(w)
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    groups = feature_group_count, batch_group_count
    how = Convolution(*geometry, *groups, precision or "default", _result_dtype(site), out_sharding)
    if site.interpreter.settings.observe:
        return observed(site, partial(show_convolution, x, w, how), x, w)
    outputs, channels, *window = dimension_numbers.rhs_spec
    x, summed = _input(site, x, w), [*window, channels]
    y, route = convolve(_operand(x), _operand(w), how, _activations(site, x, w, summed))
    if adapter := w.own_adapter:
        y += site.bind(x, jnp.broadcast_to(adapter.values(), w.shape).astype(w.dtype))[0]
    _report(site, route, x, w, summed, [outputs])
    return y


def _times_adapter(x: Any, x_axes: Axes, w: Weight, w_axes: Axes, how: Contraction) -> Any:
    """What the adapter of `w` adds, if it has one."""
    if not (adapter := w.own_adapter):
        return None
    return times_low_rank(jnp.asarray(x), x_axes, adapter, w_axes, how.precision)


def _in_order(y: jax.Array, x_axes: Axes, is_left: bool) -> jax.Array:
    """From (*batch, *free of the input, *free of the weight) to the order of the operands."""
    first, count = len(x_axes.batch), len(x_axes.free)
    return jnp.moveaxis(y, range(first, first + count), range(-count, 0)) if is_left else y


def _result_dtype(site: Site) -> np.dtype:
    for atom in (*site.eqn.invars[:2], *site.eqn.outvars):
        if atom.aval.dtype.name not in FLOAT_NAMES:
            raise DeclinedError(f"its product is one of {atom.aval.dtype}")
    return site.result.dtype


def _operand(value: Value) -> Operand:
    if isinstance(value, Weight):
        return without_activations(value.gathered().array)
    return jnp.asarray(value)


def _input(site: Site, x: Value, w: Weight) -> Value:
    if not isinstance(x, Weight):
        return x
    in_integers = has_integer_steps(x.array) and has_integer_codes(w.array)
    return x if in_integers and not (x.adapter or w.adapter) else site.dequantized(x, _AS_INPUT)


def _activations(
    site: Site, x: Value, w: Weight, summed: Sequence[int], position: int = 1
) -> Activations:
    """The weight's own setting, if it has one. `position` is its own among the operands."""
    if isinstance(x, Weight) or position in site.phase.meets_derivative:
        return Activations()
    q, settings = w.array, site.interpreter.settings
    if isinstance(q, QArrayWithActivations):
        low, high = jax.tree.map(w.of_picked, (q.input_low, q.input_high))
        q = dataclasses.replace(q, input_low=low, input_high=high)
    given = dataclasses.replace(settings.activations, is_shared=bool(site.shared))
    _, activations = split_activations(q, w.in_array(summed), given)
    if settings.watch and activations.bounds is not None:
        settings.watch(low, x)
        return Activations()
    return activations


def _report(
    site: Site, route: Route, x: Value, w: Weight, inputs: Sequence[int], outputs: Sequence[int]
) -> None:
    kind = "product" if route.kernel else "dequantized"
    site.report(w, kind, route.kernel, route.reason, inputs, outputs)
    if isinstance(x, Weight):
        if route.kernel and route.kernel.startswith("integer"):
            site.report(x, "product", route.kernel)
        else:
            site.report(x, "dequantized", reason=_AS_INPUT)
