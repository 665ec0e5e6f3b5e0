"""A product of an input with a weight, as a handler is shown it."""

from typing import NamedTuple

import jax

from jaxquant._interpret.tracked import Tracked, Value, long_axes
from jaxquant._ops.products.contraction import Axes, lengths

PRODUCTS = "dot_general", "ragged_dot_general", "conv_general_dilated"


class Product(NamedTuple):
    """A convolution contracts the channels of `x` with the window and the channels of `w`."""

    x: Value
    w: Tracked
    x_axes: Axes
    w_axes: Axes
    is_left: bool = False  # Whether the weight is the primitive's first operand.
    # Of a ragged product, whose batch axes are the rows of `x` and the experts of `w`.
    group_sizes: jax.Array | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        """In the primitive's order."""
        pair = (self.w, self.x) if self.is_left else (self.x, self.w)
        return pair if self.group_sizes is None else (*pair, self.group_sizes)


def is_matrix_in(w: Tracked, axes: Axes) -> bool:
    """Whether it has several inputs and several outputs in a product with these axes."""
    return all(long_axes(lengths(w.shape, side)) for side in (axes.free, axes.contracting))
