"""Which rows of each product's input are padding.

An array that starts with the mask's shape has the mask's padding. From there it is followed into
other layouts: transposed, sorted by expert, joined with a prefix, pooled, or split among shards.
XLA drops all of that which no product needs.
"""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.paths import listed
from jaxquant._interpret.interpreter import Handler, Site
from jaxquant._interpret.product import Product
from jaxquant._interpret.tracked import Tracked, Value, long_axes, values_of
from jaxquant._ptq.masks import masked_axes, spread_mask
from jaxquant._types.suspect import warn

# The result may have the mask's shape, with its rows in other places.
_REORDERING = {"gather", "scatter", "transpose", "rev", "all_to_all", "ppermute"}
# Given 1 for each real value and 0 for padding, these give 0 where they give only padding.
_MOVES_AND_SUMS = _REORDERING | {
    *("reshape", "squeeze", "broadcast_in_dim", "tile", "pad", "concatenate", "stack", "unstack"),
    *("slice", "split", "dynamic_slice", "dynamic_update_slice", "scatter-add", "all_gather"),
    *("reduce_sum", "reduce_max", "reduce_window_sum", "reduce_window_max", "reduce_scatter"),
}


class KnowsPadding(Handler):
    """Booleans here are True for what is real, and broadcast against their array."""

    def __init__(self) -> None:
        self._mask: Any = None
        # By the id of an array whose shape does not tell. Holding the array keeps the id its own.
        self._followed: dict[int, tuple[Any, jax.Array]] = {}
        self._missed: dict[str, None] = {}

    @contextlib.contextmanager
    def masking(self, mask: Any) -> Iterator[None]:
        """For the trace of one batch, whose mask may be None."""
        self._mask, self._missed = mask, {}
        try:
            yield
        finally:
            self._mask, self._followed = None, {}
        if self._missed:
            warn(
                f"The inputs of {listed(self._missed)} neither start with the mask's shape "
                f"{mask.shape} nor come from an array that does, so any padding counts in them."
            )

    def without_padding(self, product: Product) -> jax.Array:
        """Its input with zeros for padding, which add nothing to moments and ranges."""
        x, contracting = jnp.asarray(values_of(product.x)), product.x_axes.contracting
        if self._mask is None or isinstance(product.x, Tracked):
            return x
        if followed := self._followed.get(id(product.x)):
            return jnp.where(followed[1].any(contracting, keepdims=True), x, 0)
        if count := masked_axes(self._mask, x.shape, contracting):
            return jnp.where(spread_mask(self._mask, x.shape, count), x, 0)
        self._missed |= dict.fromkeys(leaf.path for leaf, _ in product.w.origins)
        return x

    @abc.abstractmethod
    def observed(self, site: Site, product: Product) -> jax.Array:
        """The product's result."""

    def product(self, site: Site, product: Product) -> jax.Array:
        self._follow(site, product.operands, [y := self.observed(site, product)])
        return y

    def other(self, site: Site, operands: Sequence[Value]) -> Sequence[Value]:
        self._follow(site, operands, results := super().other(site, operands))
        return results

    def enters(self, eqn: Any) -> bool:
        """Much of `jax.numpy` is jitted, such as `take`."""
        return self._mask is not None and eqn.primitive.name in ("jit", "closed_call")

    def for_shards(self, operands: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, Any]:
        """The mask is split as the first operand with its shape is."""
        if self._mask is None:
            return super().for_shards(operands, specs)
        mask, split = self._mask, jax.P()
        for x, spec in zip(operands, specs, strict=True):
            is_plain = not isinstance(x, Tracked) and id(x) not in self._followed
            count = masked_axes(self._mask, x.shape) if is_plain else 0
            if any(leading := tuple(spec)[:count]):
                real = _like(x, spread_mask(self._mask, x.shape, count))
                mask, split = real.any(range(count, x.ndim)), jax.P(*leading)
                break
        followed = [
            _like(*self._followed[id(x)]) if id(x) in self._followed else None for x in operands
        ]
        return (mask, followed), (split, list(specs))

    @contextlib.contextmanager
    def on_shard(self, operands: Sequence[Value], own: Any) -> Iterator[None]:
        outer = self._mask, self._followed
        if own is not None:
            self._mask, pairs = own[0], zip(operands, own[1], strict=True)
            self._followed = {id(x): (x, real != 0) for x, real in pairs if real is not None}
        try:
            yield
        finally:
            self._mask, self._followed = outer

    def _follow(self, site: Site, operands: Sequence[Value], results: Sequence[Any]) -> None:
        """Notes the padding of an equation's results."""
        if self._mask is None:
            return
        reorders = site.name in _REORDERING
        is_reordered = any(
            self._fits(x) and (reorders or id(x) in self._followed) for x in operands
        )
        wanted = [_holds_floats(y) and (is_reordered or not self._fits(y)) for y in results]
        if not any(wanted) or all(own is None for own in map(self._real, operands)):
            return
        found = _of_results(site, operands, list(map(self._real, operands)))
        for y, real, is_wanted in zip(results, found, wanted, strict=True):
            if is_wanted and real is not None:
                self._followed[id(y)] = y, real

    def _fits(self, x: Any) -> int:
        """How many axes the mask covers. Others must follow, or a bias could pass for a text."""
        if not _holds_floats(x):
            return 0
        return masked_axes(self._mask, x.shape, long_axes(x.shape)[-1:])

    def _real(self, x: Any) -> jax.Array | None:
        if id(x) in self._followed:
            return self._followed[id(x)][1]
        return spread_mask(self._mask, x.shape, count) if (count := self._fits(x)) else None


def _holds_floats(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) and bool(x.size)


def _like(x: jax.Array, real: Any) -> jax.Array:
    """Ones and zeros, with the shape, the type and the sharding of `x`."""
    return jnp.where(real, jnp.ones_like(x), jnp.zeros_like(x))


def _of_results(site: Site, operands: Sequence[Any], reals: list[Any]) -> list[Any]:
    """A sum is real if any of its terms is. None stands for what is not known."""
    if site.name in _MOVES_AND_SUMS:
        defaults = [site.name != "scatter-add"] + [True] * (len(operands) - 1)
        arrays = [
            _like(x, default if real is None else real)
            if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
            else x
            for x, real, default in zip(map(values_of, operands), reals, defaults, strict=True)
        ]
        return [y != 0 for y in site.bind(*arrays)]
    if site.name == "dot_general":
        return [_of_dot(site, reals)]
    if site.name == "conv_general_dilated" and reals[0] is not None:
        return [_of_convolution(site, _like(operands[0], reals[0]), operands[1].shape)]
    if site.name == "ragged_dot_general" and reals[0] is not None:
        rows = reals[0].any(range(1, reals[0].ndim))
        is_by_row = site.result.shape[0] == len(operands[0])
        return [jnp.expand_dims(rows, range(1, site.result.ndim)) if is_by_row else None]

    def elementwise(shape: Sequence[int]) -> Any:
        alike = [
            real
            for x, real in zip(operands, reals, strict=True)
            if real is not None and x.ndim == len(shape)
            if all(own in (1, length) for own, length in zip(x.shape, shape, strict=True))
        ]
        return reduce(jnp.logical_and, alike) if alike else None

    return [elementwise(getattr(y.aval, "shape", ())) for y in site.eqn.outvars]


def _of_dot(site: Site, reals: list[Any]) -> jax.Array:
    sides = []
    for side, (real, contracting, batch) in enumerate(
        zip(reals, *site.eqn.params["dimension_numbers"], strict=True)
    ):
        if real is not None:
            rows = jnp.moveaxis(real, (*batch, *contracting), range(len(batch + contracting)))
            rows = rows.any(range(len(batch), len(batch + contracting)))
            # The result has the free axes of the left side, and then those of the right one.
            start = len(batch) if side else rows.ndim
            sides.append(jnp.expand_dims(rows, range(start, start + site.result.ndim - rows.ndim)))
    return reduce(jnp.logical_and, sides)


def _of_convolution(site: Site, real: jax.Array, filters: Sequence[int]) -> jax.Array | None:
    how = site.eqn.params
    (_, channels, *_), (_, _, *taps), _ = numbers = how["dimension_numbers"]
    if how["batch_group_count"] > 1:
        return None
    window = jnp.ones([n if axis in taps else 1 for axis, n in enumerate(filters)], real.dtype)
    geometry = {n: how[n] for n in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    pixels = real.max(channels, keepdims=True)
    return lax.conv_general_dilated(pixels, window, dimension_numbers=numbers, **geometry) != 0
