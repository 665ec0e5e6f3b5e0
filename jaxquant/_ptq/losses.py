"""How far a quantized model's output is from the float model's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._ptq.masks import Masks
from jaxquant._types.checks import check_choice

LOSSES = "kl", "mse"
# A function is one of the float model's result and the quantized one's.
Loss = str | Callable[[Any, Any], Any]


def check_loss(loss: Any) -> Loss | None:
    if loss is None or callable(loss):
        return loss
    return check_choice("loss", loss, LOSSES, "a function")


def float_outputs(result: Any, masks: Masks | None = None) -> Any:
    """What a model returns, in float32 and with zeros for padding. All but floats become None."""
    reals = iter(masks.outputs or () if masks else ())

    def kept(leaf: Any) -> jax.Array | None:
        if not (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return None
        if not leaf.size:
            return None
        y, real = leaf.astype(jnp.float32), next(reals, None)
        return y if real is None else jnp.where(real, y, 0)

    if not jax.tree.leaves(outputs := jax.tree.map(kept, result)):
        raise ValueError("`fn` must return an array of floats, so that its error can be measured.")
    return outputs


def loss_of(loss: Loss, exact: Any, outputs: Any) -> jax.Array:
    """The mean KL divergence of the first output's softmax, or the mean squared error of all."""
    if callable(loss):
        if (shape := jnp.shape(value := loss(exact, outputs))) != ():
            raise ValueError(f"`loss` must return a scalar, but returns the shape {shape}.")
        return jnp.asarray(value, jnp.float32)
    exact, outputs = map(jax.tree.leaves, (exact, outputs))
    if loss == "kl":
        p, q = jax.nn.log_softmax(exact[0]), jax.nn.log_softmax(outputs[0])
        # A class that is masked out has the logit -inf.
        gap = jnp.where(jnp.isfinite(p), p, 0) - jnp.where(jnp.isfinite(p), q, 0)
        return (jnp.exp(p) * gap).sum(-1).mean()
    errors = (
        jnp.square(_finite(y, x) - _finite(x, x)) for x, y in zip(exact, outputs, strict=True)
    )
    return sum(error.sum() for error in errors) / jnp.float32(sum(x.size for x in exact))


def probe(loss: Loss, result: Any, key: jax.Array) -> jax.Array:
    """A random function whose squared slope along a small change is, on average, its loss."""
    outputs = jax.tree.leaves(result)
    keys = jax.random.split(key, len(outputs))
    if loss == "kl":
        logits = outputs[0]
        roots = jnp.sqrt(jax.lax.stop_gradient(jax.nn.softmax(logits)))
        signs = jax.random.rademacher(keys[0], logits.shape, jnp.float32)
        by_class = roots * signs * _finite(jax.nn.log_softmax(logits), logits)
        return by_class.sum() * (2 * logits.size / logits.shape[-1]) ** -0.5
    terms = (
        _finite(y, y) * jax.random.rademacher(own, y.shape, jnp.float32)
        for y, own in zip(outputs, keys, strict=True)
    )
    return sum(term.sum() for term in terms) * jnp.float32(sum(y.size for y in outputs) ** -0.5)


def _finite(values: jax.Array, exact: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(exact), values, 0)
