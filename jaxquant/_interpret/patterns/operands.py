"""Turns a match of attention, and the arrays that it reads, into the arguments of its plan."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.arrays import saturated_int32
from jaxquant._interpret.patterns.attention import Attention, Step
from jaxquant._interpret.patterns.terms import Factor, Term, leaves
from jaxquant._interpret.rules.attention import as_it_lies, is_cache
from jaxquant._interpret.rules.moves import reshaped
from jaxquant._interpret.tracked import has_axes, values_of
from jaxquant._ops.attention.attend import HIDING_BIAS, Axes, attend_on_kernel
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import FLOAT32

# A score that is added to this is lost in its rounding, as if the constant had replaced it.
_ABSORBING = -1e20
# The kernel works on tiles of 64 positions, and XLA can be faster on floats that fill a quarter.
_FEWEST_POSITIONS = 17


def fused_attention(match: Attention, read: Callable[[Any], Any]) -> tuple[jax.Array, str]:
    """The result, and the backend that computes it. `read` gives the value of each atom."""
    is_packed = has_axes(read(match.key.atom)) or has_axes(read(match.value.atom))
    if match.positions.length < _FEWEST_POSITIONS and not is_packed:
        raise DeclinedError(f"XLA is as fast for float keys of under {_FEWEST_POSITIONS} positions")
    scores = _Scores(match, read)
    order = [f for f in match.query.factors if f is not match.depth]
    order += [f for f in scores.order if f not in order and f is not match.positions]
    query = _aligned(match.query, read, [*order, match.depth])
    query = jnp.broadcast_to(query, [f.length for f in (*order, match.depth)])
    for factor in scores.factors:
        query = query.astype(FLOAT32) * _moved(factor, scores.order, [*order, match.depth])

    letters = _Letters(match, order, scores)
    key, key_axes, key_index = _cache(match.key, read, letters)
    value, value_axes, value_index = _cache(match.value, read, letters)
    batch, of_scores = letters.units + letters.of(order), letters.of(scores.order)
    y, backend = attend_on_kernel(
        jnp.expand_dims(query, range(len(letters.units))),
        key,
        value,
        Axes(batch + "d", key_axes, value_axes, batch + "e", of_scores, of_scores),
        scale=scores.scale,
        soft_cap=scores.cap,
        bias=scores.bias,
        mask=scores.mask,
        varies=scores.varies,
        fill=scores.fill,
        key_index=key_index,
        value_index=value_index,
        dtype=match.output.atom.aval.dtype,
    )
    y = lax.squeeze(y, range(len(letters.units)))
    order.append(match.value_depth)
    if scores.has_weights is not None:
        y = jnp.where(_moved(scores.has_weights, scores.order, order), y, 0)
    return _moved(y, order, match.output.factors).reshape(match.output.atom.aval.shape), backend


class _Scores:
    """Brings the steps into the form `where(mask, cap(scale * factors * q k) + bias, fill)`.

    Its arrays have an axis for each factor of `order`, which may have length 1.
    """

    def __init__(self, match: Attention, read: Callable[[Any], Any]) -> None:
        batch = [f for f in match.output.factors if f is not match.value_depth]
        # A large mask or bias is read where it lies.
        operands = [step.operand for step in match.steps if step.operand]
        largest = max(operands, key=lambda term: term.atom.aval.size, default=match.scores)
        own = [f for f in largest.factors if f in batch]
        self.order = [*(f for f in batch if f not in own), *own, match.positions]
        self._read = read
        self.scale, self.fill, self.factors = 1.0, -math.inf, list[jax.Array]()
        self.cap: float | None = None
        self.bias: Any = None
        self.mask: Any = None
        self.varies: Any = None  # The masks that have become a part of the bias.
        self.has_weights: Any = None
        for step in match.steps:
            self._take(step)
        if self.fill > HIDING_BIAS or math.isnan(self.fill):
            raise DeclinedError(
                f"a masked score is {self.fill:g}, and must be {HIDING_BIAS:g} or less"
            )
        if match.zeroing:
            self._zero_rows(match)

    def _take(self, step: Step) -> None:
        has_offset = self.bias is not None or self.mask is not None
        if step.kind == "scale":
            self.scale *= step.number
            self.cap = self.cap and abs(self.cap * step.number)
            self.bias = None if self.bias is None else self.bias * step.number
            if self.mask is not None:
                with np.errstate(over="ignore"):
                    self.fill = float(np.float32(self.fill * step.number))
        elif step.kind == "add":
            self._mask_to_bias()
            added = self._operand(step).astype(FLOAT32)
            added = added if step.number > 0 else -added
            self.bias = added if self.bias is None else self.bias + added
        elif step.kind in ("keep", "hide"):
            if step.number != self.fill:
                self._mask_to_bias()
            self.mask = self._kept(step) if self.mask is None else self.mask & self._kept(step)
            self.fill = step.number
        elif has_offset or self.cap:
            raise DeclinedError(f"`{step.kind}` follows a bias, a mask or a soft cap")
        elif step.kind == "tanh":
            self.cap = 1.0
        elif (factor := self._operand(step).astype(FLOAT32)).shape[-1] > 1:
            raise DeclinedError("its scores have a factor for each key")
        else:
            self.factors.append(factor if step.kind == "mul" else 1 / factor)

    def _mask_to_bias(self) -> None:
        if self.mask is None:
            return
        if not self.fill <= _ABSORBING:
            raise DeclinedError(f"its masked scores of {self.fill:g} are changed again")
        self.bias = jnp.where(
            self.mask, 0 if self.bias is None else self.bias, FLOAT32.type(self.fill)
        )
        self.varies = self.mask if self.varies is None else self.varies & self.mask
        self.mask, self.fill = None, -math.inf

    def _zero_rows(self, match: Any) -> None:
        """Where a row has any weight, those of its hidden positions are 0 already."""
        if self.bias is not None and self.fill != -math.inf:
            raise DeclinedError("it has a bias, and its weights are masked after the softmax")
        kept = self._kept(match.zeroing)
        self.has_weights = kept.any(-1, keepdims=True)
        if self.mask is None:
            return
        masks = [step for step in match.steps if step.kind in ("keep", "hide")]
        if len(masks) > 1 and self.fill != -math.inf:
            raise DeclinedError("it has several masks, and one masks its weights too")
        # The other rows are dropped, but NaN in them would reach the derivatives.
        self.mask |= ~self.has_weights

    def _kept(self, step: Step) -> jax.Array:
        return self._operand(step) if step.kind == "keep" else ~self._operand(step)

    def _operand(self, step: Any) -> jax.Array:
        return _aligned(step.operand, self._read, self.order)


class _Letters:
    def __init__(self, match: Attention, order: Sequence[Factor], scores: _Scores) -> None:
        arrays = [x for x in (scores.bias, scores.mask) if x is not None]
        rows = [f for f in order if f not in (*match.key.factors, *match.value.factors)]

        def likeness_to_positions(factor: Factor) -> tuple[bool, int]:
            return any(x.shape[scores.order.index(factor)] > 1 for x in arrays), factor.length

        # The kernel groups neighbours along `t`, which are likely to see the same keys.
        self._letters = {match.positions: "s", match.depth: "d", match.value_depth: "e"}
        self._letters |= {max(rows, key=likeness_to_positions): "t"} if rows else {}
        spare = iter(string.ascii_uppercase)
        self._letters = dict(zip(order, spare, strict=False)) | self._letters
        # Axes of length 1 get letters too: XLA may copy a cache that is updated and then reshaped.
        count = max(term.axes.count(()) for term in (match.key, match.value))
        self.units = "".join(next(spare) for _ in range(count))

    def of(self, factors: Sequence[Factor]) -> str:
        return "".join("#" if f.index is not None else self._letters[f] for f in factors)


def _cache(term: Term, read: Callable[[Any], Any], letters: _Letters) -> tuple[Any, str, list[Any]]:
    """Keys or values, their letters and their indices."""
    x, units = read(term.atom), iter(letters.units)
    axes = [own for axis in term.axes for own in [[f] for f in leaves(axis)] or [[]]]
    shape = tuple(axis[0].length if axis else 1 for axis in axes)
    names = "".join(letters.of(axis) or next(units) for axis in axes)
    indices = [read(f.index) for f in term.factors if f.index is not None]
    indices = [saturated_int32(jnp.asarray(values_of(index))) for index in indices]
    if not has_axes(x):
        return jnp.reshape(values_of(x), shape), names, indices
    # A layer before a softmax, and one after it, are attention in form alone.
    is_matrix = sum(f.index is None for f in term.factors) == 2 and not x.is_altered
    if is_matrix or not is_cache(x):
        raise DeclinedError("its keys or values are the weights of a layer")
    x = x if shape == x.shape else reshaped(x, shape)
    array, layer = as_it_lies(x)
    return array, "#" * len(layer) + names, [*layer, *indices]


def _aligned(term: Term, read: Callable[[Any], Any], order: Sequence[Factor]) -> jax.Array:
    if has_axes(x := read(term.atom)):
        raise DeclinedError("a QArray is its query, or changes its scores")
    return _moved(jnp.reshape(values_of(x), [f.length for f in term.factors]), term.factors, order)


def _moved(x: jax.Array, old: Sequence[Factor], new: Sequence[Factor]) -> jax.Array:
    """`x` with an axis for each of `new`. Those that come or go have length 1."""
    x = lax.squeeze(x, [axis for axis, factor in enumerate(old) if factor not in new])
    old = [factor for factor in old if factor in new]
    x = x.transpose([old.index(factor) for factor in new if factor in old])
    return jnp.expand_dims(x, [axis for axis, factor in enumerate(new) if factor not in old])
