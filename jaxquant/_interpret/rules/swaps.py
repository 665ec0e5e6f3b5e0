"""What becomes of a `FloatWeight`. Any other primitive takes its values, as in `derived`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._interpret.float_weight import (
    FloatWeight,
    Product,
    derived,
    has_path,
    is_data,
    is_matrix,
    plain,
)
from jaxquant._interpret.interpreter import Site, float_rule
from jaxquant._interpret.weight import long_axes
from jaxquant._ops.products.contraction import Axes, axes_from, lengths
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import FLOAT_NAMES


@float_rule("dot_general")
def _dot_general(site: Site, a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    summed, batch = dimension_numbers
    a_axes, b_axes = map(axes_from, batch, summed, (jnp.ndim(plain(a)), jnp.ndim(plain(b))))
    is_left = _likeness(a, a_axes) > _likeness(b, b_axes)
    # Blocks run through the weight's own order, where `einsum` lists axes by their letters.
    order = np.argsort(summed[0 if is_left else 1])
    a_axes, b_axes = (
        x._replace(contracting=tuple(x.summed[i] for i in order)) for x in (a_axes, b_axes)
    )
    first, middle = len(a_axes.batch), len(a_axes.batch) + len(a_axes.free)
    of_a, of_b = tuple(range(first, middle)), tuple(range(middle, site.result.ndim))
    if is_left:
        product = Product(b_axes, a_axes, Axes(tuple(range(first)), of_b, of_a))
    else:
        product = Product(a_axes, b_axes, Axes(tuple(range(first)), of_a, of_b))
    return _swapped(site, product, a, b, is_left=is_left)


@float_rule("ragged_dot_general")
def _ragged_dot(
    site: Site, x: Any, w: Any, sizes: Any, *, ragged_dot_dimension_numbers: Any, **_: Any
) -> Any:
    numbers = ragged_dot_dimension_numbers
    (x_summed, w_summed), (batch, _) = numbers.dot_dimension_numbers
    if batch or not numbers.rhs_group_dimensions:
        raise DeclinedError("it is not a stack of matrices that groups of rows meet")
    x_axes = axes_from((), x_summed, plain(x).ndim)
    w_axes = axes_from(numbers.rhs_group_dimensions, w_summed, plain(w).ndim)
    y_axes = axes_from((), range(len(x_axes.free), site.result.ndim), site.result.ndim)
    return _swapped(site, Product(x_axes, w_axes, y_axes, *_for_any_floats(site)), x, w, sizes)


@float_rule("conv_general_dilated")
def _convolution(
    site: Site, x: Any, w: Any, *, dimension_numbers: lax.ConvDimensionNumbers, **_: Any
) -> Any:
    images, (outputs, inputs, *window), results = dimension_numbers
    x_axes, y_axes = (axes_from((), spec[1:2], len(spec)) for spec in (images, results))
    w_axes = Axes((), (outputs,), (inputs,))
    return _swapped(
        site, Product(x_axes, w_axes, y_axes, *_for_any_floats(site), tuple(window)), x, w
    )


@float_rule("gather")
def _gather(site: Site, w: Any, indices: Any, *, slice_sizes: Any, **_: Any) -> Any:
    """Experts that the data picks are still weights. Rows of an embedding are not."""
    results = site.bind(plain(w), plain(indices))
    return derived(results, [w] if len(long_axes(slice_sizes)) > 1 else [w, indices])[0]


@float_rule("mul", "select_n")
def _masked(site: Site, *values: Any, **_: Any) -> Any:
    """A mask that prunes a weight may come from anywhere."""
    is_select = site.eqn.primitive.name == "select_n"
    wholes = [w for w in values if is_matrix(w) and w.values.shape == site.result.shape]
    is_pruned = not is_select and wholes and not wholes[0].is_repeated
    return derived(site.bind(*map(plain, values)), wholes if is_pruned else values[is_select:])[0]


@float_rule("custom_jvp_call", "custom_vjp_call")
def _custom_derivative(site: Site, *values: Any, **_: Any) -> Sequence[Any]:
    if any(map(is_matrix, values)) and any(map(is_data, values)):
        raise DeclinedError("its function has a derivative of its own")
    return derived(site.bind(*map(plain, values)), values)


def _serves_as_matrix(value: Any, axes: Axes, window: Sequence[int] = ()) -> bool:
    sides = axes.free, (*window, *axes.summed)
    return has_path(value) and all(long_axes(lengths(value.values.shape, side)) for side in sides)


def _likeness(value: Any, axes: Axes) -> tuple[int, ...]:
    """To a weight. Of two parameters, the input is one that is repeated, or else the smaller."""
    return (not value.is_repeated, value.values.size) if _serves_as_matrix(value, axes) else ()


def _for_any_floats(site: Site) -> tuple[Any, tuple[tuple[str, Any], ...]]:
    parameters = site.eqn.params | {"preferred_element_type": None, "out_sharding": None}
    return site.eqn.primitive, tuple((name, parameters[name]) for name in site.eqn.params)


def _swapped(site: Site, product: Product, *values: Any, is_left: bool = False) -> Any:
    """`values` are the primitive's operands. The weight is the second, unless it `is_left`."""
    ordered = values[:: -1 if is_left else 1]
    operands, w, y = [jnp.asarray(plain(value)) for value in ordered], ordered[1], None
    if _serves_as_matrix(w, product.w, product.window) and operands[0].size and site.result.size:
        if other := {a.dtype.name for a in (*operands[:2], site.result)} - set(FLOAT_NAMES):
            raise DeclinedError(f"its product is one of {min(other)}")
        swap: Any = site.interpreter.settings.swap
        product = product._replace(precision=site.eqn.params["precision"] or "default")
        y = swap(w.paths, site.interpreter.place, product, operands, site.result)
    y = site.bind(*map(plain, values))[0] if y is None else y
    # As in `w + up @ down`. It is no weight by itself, but leaves one a weight.
    return y if any(map(is_data, values)) else FloatWeight(y)
