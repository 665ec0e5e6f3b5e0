"""Which rows of each product's input, and of each output, are padding.

An array that starts with the mask's shape has the mask's padding. From there it is followed into
other layouts: transposed, sorted by expert, joined with a prefix, pooled, or split among shards.
XLA drops all of that which no product needs.
"""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.paths import listed
from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Handler, Site
from jaxquant._interpret.product import Product
from jaxquant._interpret.tracked import Tracked, Value, long_axes, values_of
from jaxquant._ptq.masks import Masks, masked_axes, spread_mask
from jaxquant._types.suspect import warn

# The result may have the mask's shape, with its rows in other places.
_REORDERING = {"gather", "scatter", "transpose", "rev", "all_to_all", "ppermute"}
# Given 1 for each real value and 0 for padding, these give 0 where they give only padding.
_MOVES_AND_SUMS = _REORDERING | {
    *("reshape", "squeeze", "broadcast_in_dim", "tile", "pad", "concatenate", "stack", "unstack"),
    *("slice", "split", "dynamic_slice", "dynamic_update_slice", "scatter-add", "all_gather"),
    *("reduce_sum", "reduce_max", "reduce_window_sum", "reduce_window_max", "reduce_scatter"),
    *("all_gather_invariant", "psum", "psum_invariant"),
}


class KnowsPadding(Handler):
    """Booleans here are True for what is real, and broadcast against their array."""

    def __init__(self) -> None:
        self._mask: Any = None
        # By the id of an array whose shape does not tell. Holding the array keeps the id its own.
        self._followed: dict[int, tuple[Any, jax.Array]] = {}
        # The same for what does not depend on the batch, as a table with a row for each token.
        self._fixed: dict[int, Any] = {}
        self._missed: dict[str, None] = {}

    @contextlib.contextmanager
    def masking(self, masks: Masks | None, parameters: Any) -> Iterator[None]:
        """For the trace of one batch."""
        self._mask = masks and masks.given
        self._fixed, self._missed = {id(x): x for x in jax.tree.leaves(parameters)}, {}
        try:
            yield
        finally:
            self._mask, self._followed, self._fixed = None, {}, {}
        if masks and self._missed:
            warn(
                f"The inputs of {listed(self._missed)} neither start with the mask's shape "
                f"{masks.given.shape} nor come from an array that does, so any padding "
                f"counts in them."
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
        name = eqn.primitive.name
        is_call = name in ("jit", "closed_call", "shard_map") or (name == "remat2" and self.unrolls)
        return self._mask is not None and is_call

    def on_shards(
        self, shard_map: Any, body: Any, operands: Sequence[Any], ins: Any, outs: Any
    ) -> Sequence[jax.Array]:
        if self._mask is None:
            return super().on_shards(shard_map, body, operands, ins, outs)
        fixed = list(map(self._is_fixed, operands))

        def with_padding(mask: Any, reals: Any, operands: Any) -> Any:
            outer = self._mask, self._followed, self._fixed
            self._mask, self._followed = mask, {}
            self._fixed = {id(x): x for x in itertools.compress(operands, fixed)}
            self._take_over(operands, reals)
            results = body(*operands)
            reals = self._handed_over(results)
            self._mask, self._followed, self._fixed = outer
            return results, reals

        mask, split = self._mask_to_split(operands, ins)
        reals = self._handed_over(operands)
        specs = tuple(None if real is None else s for real, s in zip(reals, ins, strict=True))
        run = shard_map(with_padding, in_specs=(split, specs, ins), out_specs=(outs, outs))
        results, reals = run(mask, reals, operands)
        self._take_over(results, reals)
        return results

    def _mask_to_split(self, operands: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, jax.P]:
        """It is split as the first operand with its shape is, which may hold tokens."""
        for x, spec in zip(operands, specs, strict=True):
            if isinstance(x, jax.Array) and not (id(x) in self._followed or self._is_fixed(x)):
                count = masked_axes(self._mask, x.shape)
                if any(leading := tuple(spec)[:count]):
                    real = _like(x, spread_mask(self._mask, x.shape, count))
                    return real.any(range(count, x.ndim)), jax.P(*leading)
        return self._mask, jax.P()

    def _handed_over(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """What is known of their padding, in arrays that can be split and joined as they are."""
        pairs = (self._followed.get(id(x)) for x in arrays)
        return tuple(pair and _like(*pair) for pair in pairs)

    def _take_over(self, arrays: Sequence[Any], reals: Sequence[Any]) -> None:
        pairs = zip(arrays, reals, strict=True)
        self._followed |= {id(x): (x, real != 0) for x, real in pairs if real is not None}

    def _follow(self, site: Site, operands: Sequence[Value], results: Sequence[Any]) -> None:
        """Notes the padding of an equation's results."""
        if self._mask is None:
            return
        if all(map(self._is_fixed, operands)):
            self._fixed |= {id(y): y for y in results}
            return
        reorders = site.name in _REORDERING
        is_reordered = any(
            self._fits(x) and (reorders or id(x) in self._followed) for x in operands
        )
        wanted = [_holds_floats(y) and (is_reordered or not self._fits(y)) for y in results]
        reals = list(map(self._real, operands)) if any(wanted) else []
        if all(real is None for real in reals):
            return
        found = _of_results(site, operands, reals)
        for y, real, is_wanted in zip(results, found, wanted, strict=True):
            if is_wanted and real is not None:
                self._followed[id(y)] = y, real

    def _is_fixed(self, x: Any) -> bool:
        return id(x) in self._fixed or not isinstance(x, jax.core.Tracer | Tracked)

    def _fits(self, x: Any) -> int:
        """How many axes the mask covers. Others must follow, or a bias could pass for a text."""
        if not _holds_floats(x) or self._is_fixed(x):
            return 0
        return masked_axes(self._mask, x.shape, long_axes(x.shape)[-1:])

    def _real(self, x: Any) -> jax.Array | None:
        if id(x) in self._followed:
            return self._followed[id(x)][1]
        return spread_mask(self._mask, x.shape, count) if (count := self._fits(x)) else None


class _Outputs(KnowsPadding):
    unrolls = True

    def observed(self, site: Site, product: Product) -> jax.Array:
        return Fused().product(site, product)

    def of(self, y: jax.Array) -> jax.Array | None:
        if followed := self._followed.get(id(y)):
            return followed[1]
        count = masked_axes(self._mask, y.shape)
        return spread_mask(self._mask, y.shape, count) if count else None


def with_outputs(masks: Masks, run: Callable[[Handler], Any], parameters: Any) -> Masks:
    """`run` gives the model's result under a handler. Mostly, no product is needed for this."""
    with (handler := _Outputs()).masking(masks, parameters):
        outputs = filter(_holds_floats, jax.tree.leaves(run(handler)))
        return masks._replace(outputs=list(map(handler.of, outputs)))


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
    if site.name == "dot_general" and all(real is not None for real in reals):
        # Zeros are no terms, or every slot of an expert would be real after a one-hot dispatch.
        terms = (_like(x, real & (x != 0)) for x, real in zip(operands, reals, strict=True))
        return [site.bind(*terms)[0] != 0]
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
    """With padding on one side only."""
    side = int(reals[0] is None)
    contracting, batch = (tuple(axes[side]) for axes in site.eqn.params["dimension_numbers"])
    rows = jnp.moveaxis(reals[side], batch + contracting, range(len(batch + contracting)))
    rows = rows.any(range(len(batch), len(batch + contracting)))
    # The result has the free axes of the left side, and then those of the right one.
    start = len(batch) if side else rows.ndim
    return jnp.expand_dims(rows, range(start, start + site.result.ndim - rows.ndim))


def _of_convolution(site: Site, real: jax.Array, filters: Sequence[int]) -> jax.Array | None:
    how = site.eqn.params
    (_, channels, *_), (_, _, *taps), _ = numbers = how["dimension_numbers"]
    if how["batch_group_count"] > 1:
        return None
    window = jnp.ones([n if axis in taps else 1 for axis, n in enumerate(filters)], real.dtype)
    geometry = {n: how[n] for n in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    pixels = real.max(channels, keepdims=True)
    return lax.conv_general_dilated(pixels, window, dimension_numbers=numbers, **geometry) != 0
