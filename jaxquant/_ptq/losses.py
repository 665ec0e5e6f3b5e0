"""How far a quantized model's output is from the float model's."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._ptq.masks import without_padding

LOSSES = ("kl", "mse")


def float_outputs(result: Any, mask: Any = None) -> list[jax.Array]:
    """The float arrays among what a model returns, in float32, with zeros for padding."""
    leaves = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size]
    if not floats:
        raise ValueError("`fn` must return an array of floats, so that its error can be measured.")
    return [without_padding(leaf.astype(jnp.float32), mask) for leaf in floats]


def loss_of(loss: str, exact: list[jax.Array], outputs: list[jax.Array]) -> jax.Array:
    """The mean KL divergence of the first output's softmax, or the mean squared error of all."""
    if loss == "kl":
        p, q = jax.nn.log_softmax(exact[0]), jax.nn.log_softmax(outputs[0])
        # A class that is masked out has the logit -inf.
        gap = jnp.where(jnp.isfinite(p), p, 0) - jnp.where(jnp.isfinite(p), q, 0)
        return (jnp.exp(p) * gap).sum(-1).mean()
    errors = (
        jnp.square(_finite(y, x) - _finite(x, x)) for x, y in zip(exact, outputs, strict=True)
    )
    return sum(error.sum() for error in errors) / jnp.float32(sum(x.size for x in exact))


def probe(loss: str, outputs: list[jax.Array], key: jax.Array) -> jax.Array:
    """A random function whose squared slope along a small change is, on average, its loss."""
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
