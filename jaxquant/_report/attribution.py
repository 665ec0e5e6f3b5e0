"""The loss of a quantized model on data, and each matrix's part in it.

Let L(t) be the loss with the weights w + t * error, where each matrix has a t of its own. L and its
slope are zero at t = 0. So along the line on which all t are equal, L(t) = a t² + b t³ + ..., and

    3/4 * L'(2/3) = a + b + ...

which is L(1) up to the fourth order. L' is a sum over the matrices, and those terms are the parts.
A user's loss may have a slope at 0, so its L' is integrated by Gauss's rule with two points.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import is_qarray
from jaxquant._interpret.fused import Fused
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.losses import Loss, float_outputs, loss_of
from jaxquant._ptq.masks import Masks
from jaxquant._ptq.model import Model
from jaxquant._report.changes import Change, base_of, error_of
from jaxquant._types.fake_quantized import FakeQuantized

# Values of t, each with its weight.
_ONE_POINT = {2 / 3: 3 / 4}
_TWO_POINTS = {1 / 2 - 12**-0.5: 1 / 2, 1 / 2 + 12**-0.5: 1 / 2}
# JAX has no exception of its own for this.
_NO_DERIVATIVE = re.compile(
    "reverse-mode differentiation|differentiation rule|not support JVP|cannot be differentiated"
    "|linearization failed",
    re.IGNORECASE,
)

Leaves = dict[int, Any]
Outputs = Any


class Attribution:
    """Sums over batches, in which each weighs as much as it has outputs."""

    def __init__(
        self,
        model: Model,
        quantized: Model,
        changes: Mapping[int, Change],
        handler: Fused,
        loss: Loss,
    ) -> None:
        self._model, self._quantized = model, quantized
        self._changes, self._handler = changes, handler
        self._after = {key: change.after for key, change in changes.items()}
        self._has_activations = handler.activations.rule is not None or any(
            _has_activations(change.stored) for change in changes.values()
        )
        self._loss, self.loss_name = loss, "loss" if callable(loss) else loss
        self._points = _TWO_POINTS if callable(loss) else _ONE_POINT
        self.count = 0
        self.loss = self.agreement = self.activations = 0.0
        self.parts = {key: np.zeros(len(change.signal)) for key, change in changes.items()}
        # The arrays whose parts took forward passes.
        self.alone: set[int] = set()
        self._exact, self._real = jax.jit(self._run), jax.jit(self._score)
        self._between = jax.jit(self._mixed)
        self._gradient: Any = jax.jit(jax.grad(self._mixed))

    def add(self, batch: Batch) -> None:
        floats, packed = self._model.arrays, self._quantized.arrays | self._quantized.packed
        exact = self._exact(floats, batch)
        count = _count(self.loss_name, exact)
        loss, agreement = map(float, self._real(packed, batch, exact))
        operands = floats, self._after, batch, exact

        def loss_at(t: Leaves) -> float:
            return float(self._between(t, *operands))

        # Padding is zeros in both models: it adds no loss, and always agrees.
        real = _count(self.loss_name, exact, batch.mask)
        self.count += real
        self.loss += count * loss
        self.agreement += count * agreement - (count - real)
        if self._has_activations:
            self.activations += count * (loss - loss_at(self._everywhere(1)))
        if loss == 0:
            return
        slopes = [self._slopes(self._everywhere(t), *operands) for t in self._points]
        for key, change in self._changes.items():
            own = [np.asarray(at.get(key, np.nan), np.float64).ravel() for at in slopes]
            slope = np.dot(list(self._points.values()), np.broadcast_arrays(*own))
            if slope.any() and np.isfinite(slope).all():
                self.parts[key] += count * slope
            elif change.is_used and change.noise.any():
                self.parts[key] += count * self._each_alone(key, loss_at)
                self.alone.add(key)

    def _everywhere(self, t: float) -> Leaves:
        return {key: np.full(c.stack_shape, t, np.float32) for key, c in self._changes.items()}

    def _each_alone(self, key: int, loss_at: Callable[[Leaves], float]) -> np.ndarray:
        losses = np.zeros_like(self.parts[key])
        for matrix in range(len(losses)):
            t = self._everywhere(0)
            t[key].flat[matrix] = 1
            losses[matrix] = loss_at(t)
        return losses

    def _slopes(self, *operands: Any) -> Leaves:
        """Empty if the model has no reverse derivative, as with a `while_loop` or a callback."""
        if self._gradient:
            try:
                return self._gradient(*operands)
            except (NotImplementedError, ValueError) as error:
                if not _NO_DERIVATIVE.search(str(error)):
                    raise
                self._gradient = None
        return {}

    def _run(self, floats: Leaves, batch: Batch) -> Outputs:
        return float_outputs(self._model.run(floats, batch), batch.mask)

    def _score(self, packed: Leaves, batch: Batch, exact: Outputs) -> tuple[jax.Array, jax.Array]:
        """The quantized model's loss, and how often its top class is the float model's."""
        outputs = float_outputs(self._quantized.run(packed, batch, self._handler), batch.mask)
        tops = (jnp.atleast_1d(jax.tree.leaves(y)[0]).argmax(-1) for y in (exact, outputs))
        return loss_of(self._loss, exact, outputs), jnp.equal(*tops).mean(dtype=jnp.float32)

    def _mixed(
        self, t: Leaves, floats: Leaves, after: Leaves, batch: Batch, exact: Outputs
    ) -> jax.Array:
        """L(t)."""
        moved = {key: _moved(floats[key], after[key], t[key]) for key in after}
        return loss_of(self._loss, exact, self._run(floats | moved, batch))


def _moved(before: jax.Array, after: Any, t: jax.Array) -> jax.Array:
    # One broken matrix must not spoil the measurement of the others.
    step = jnp.where(t == 0, 0, t * error_of(before, after))
    return (before.astype(jnp.float32) + step).astype(before.dtype)


def _has_activations(stored: Any) -> bool:
    q = base_of(stored)
    return isinstance(stored, FakeQuantized) or (is_qarray(q) and q._input.activations is not None)


def _count(name: str, result: Outputs, masks: Masks | None = None) -> int:
    """What the loss is a mean over, less any padding."""
    outputs = jax.tree.leaves(result)
    reals = (masks and masks.outputs) or [None] * len(outputs)
    sizes = [
        y.size if real is None else y.size // real.size * int(jnp.count_nonzero(real))
        for y, real in zip(outputs, reals, strict=True)
    ]
    if name != "kl":
        return int(sum(sizes))
    if not outputs[0].ndim:
        raise ValueError("`loss='kl'` needs logits, but the first output of `fn` is a scalar.")
    return int(sizes[0] // outputs[0].shape[-1])
