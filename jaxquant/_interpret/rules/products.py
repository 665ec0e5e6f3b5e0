"""Products and convolutions. These rules tell the weight from the input, and call the handler."""

from typing import Any

from jax import lax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.product import Product, is_matrix_in
from jaxquant._interpret.tracked import Value, has_axes, has_origin, values_of
from jaxquant._ops.products.contraction import Axes, axes_from
from jaxquant._types.declined import DeclinedError

_NOT_EXPERTS = "it is not a stack of matrices for groups of rows"


@rule("dot_general", needs_axes=False)
def _dot_general(
    site: Site,
    a: Any,
    b: Any,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any = None,
) -> Value:
    return site.handler.product(site, as_product(site, a, b))


def as_product(site: Site, a: Any, b: Any) -> Product:
    """Of a `dot_general`."""
    contracting, batch = site.eqn.params["dimension_numbers"]
    a_axes, b_axes = map(axes_from, batch, contracting, (x.aval.ndim for x in site.eqn.invars))
    if _likeness(a, a_axes) > _likeness(b, b_axes):
        return Product(b, a, b_axes, a_axes, is_left=True)
    return Product(a, b, a_axes, b_axes)


def _likeness(value: Any, axes: Axes) -> tuple[int, ...]:
    """To a weight. Of two parameters, the input is one that is repeated, or else the smaller."""
    if has_axes(value):
        return 2 + value.is_packed, value.size
    if not has_origin(value):
        return ()
    return is_matrix_in(value, axes), not value.is_repeated, value.size


@rule("ragged_dot_general", needs_axes=False)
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
) -> Value:
    numbers = ragged_dot_dimension_numbers
    (x_contracting, w_contracting), (batch, _) = numbers.dot_dimension_numbers
    x_axes = axes_from(numbers.lhs_ragged_dimensions, x_contracting, x.ndim)
    w_axes = axes_from(numbers.rhs_group_dimensions, w_contracting, w.ndim)
    if batch or not w_axes.batch or (has_axes(w) and (x_axes.free or not sizes.size)):
        raise DeclinedError(_NOT_EXPERTS)
    return _with_weight(
        site, Product(x, w, x_axes, w_axes, group_sizes=values_of(sizes)), _NOT_EXPERTS
    )


@rule("conv_general_dilated", needs_axes=False)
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
) -> Value:
    return _with_weight(site, as_convolution(site, x, w), "it is convolved with float filters")


def as_convolution(site: Site, x: Any, w: Any) -> Product:
    (_, channels, *_), (outputs, inputs, *window), _ = site.eqn.params["dimension_numbers"]
    return Product(x, w, axes_from((), [channels], x.ndim), Axes((), (outputs,), (*window, inputs)))


def _with_weight(site: Site, product: Product, otherwise: str) -> Value:
    """For a primitive whose weight can only be its second operand."""
    if has_axes(product.x) and not has_axes(product.w):
        raise DeclinedError(otherwise)
    if not has_origin(product.w):
        return site.handler.other(site, product.operands)[0]
    return site.handler.product(site, product)
