"""The axes of a product that is trained, in a form that `jax.jit` takes as a static argument."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.product import Product
from jaxquant._ops.products.contraction import Axes, axes_from, lengths


class Geometry(NamedTuple):
    """What is linear in an input (M, K) and in a weight (N, K), with a result (M, N)."""

    x: Axes
    w: Axes
    y: Axes  # Its contracting axes are N.
    # None for a batch of plain matrix products. Otherwise JAX's, with its parameters as pairs.
    primitive: Any = None
    parameters: tuple[tuple[str, Any], ...] = ()
    window: tuple[int, ...] = ()  # A filter's taps, which are contracted whichever way it is used.
    precision: Any = "default"

    def bind(self, *operands: jax.Array) -> jax.Array:
        return self.primitive.bind(*operands, **dict(self.parameters))


def geometry_of(site: Site, product: Product) -> Geometry:
    x, w, ndim, given = product.x_axes, product.w_axes, site.result.ndim, site.eqn.params
    precision = given["precision"] or "default"
    if site.name == "dot_general":
        # Blocks run through the weight's own order, where `einsum` lists axes by their letters.
        order = np.argsort(w.contracting).tolist()
        x, w = (axes._replace(contracting=lengths(axes.contracting, order)) for axes in (x, w))
        first = len(w.batch) if product.is_left else ndim - len(w.free)
        y = axes_from(range(len(w.batch)), range(first, first + len(w.free)), ndim)
        return Geometry(x, w, y, precision=precision)
    # It is bound to operands of any float type.
    free = "preferred_element_type", "out_sharding"
    parameters = tuple((name, None if name in free else value) for name, value in given.items())
    if product.group_sizes is None:
        y = axes_from((), given["dimension_numbers"].out_spec[1:2], ndim)
        w, window = w._replace(contracting=w.contracting[-1:]), w.contracting[:-1]
    else:
        x, window = axes_from((), x.contracting, sum(map(len, x))), ()
        y = axes_from((), range(len(x.free), ndim), ndim)
    return Geometry(x, w, y, site.eqn.primitive, parameters, window, precision)
