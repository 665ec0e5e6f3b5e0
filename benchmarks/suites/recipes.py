"""A transformer's training step under each recipe, and Adam's update in 8 bits, beside float32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import optax

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contest, Scope
from benchmarks.contenders import jitted, tree_bytes
from benchmarks.data import normal
from examples import transformer

RECIPES = "int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"
WIDTHS = 128, 256, 512, 1024


def step(config: transformer.Config, recipe: str | None, *arguments: Any) -> Any:
    params, state, tokens, key = arguments
    loss = partial(transformer.loss, config)
    loss = jq.fake_quantized(loss, recipe, key=key) if recipe else loss
    value, gradients = jax.value_and_grad(loss)(params, tokens)
    updates, state = transformer.adamw(100).update(gradients, state, params)
    return value, optax.apply_updates(params, updates), state


def kept_over_float(recipe: str, tokens: int, width: int) -> float:
    """What the backward pass of one product keeps: its input, and its weight."""
    operands = [jax.ShapeDtypeStruct((rows, width), "float32") for rows in (width, tokens)]
    layer = jq.fake_quantized(lambda w, x: x @ w, recipe, key=jax.random.key(0))
    kept = jax.tree.leaves(jax.eval_shape(lambda *pair: jax.vjp(layer, *pair)[1], *operands))
    return tree_bytes([leaf for leaf in kept if leaf.ndim > 1]) / tree_bytes(operands)


def step_contest(recipe: str, config: transformer.Config) -> Contest:
    params, key = transformer.initial(config, jax.random.key(0)), jax.random.key(1)
    arguments = params, transformer.adamw(100).init(params), transformer.batches(config, 1, 0)[0]
    entries = {
        name: jitted(partial(step, config, own), *arguments, key, values=lambda result: result[0])
        for name, own in ((OURS, recipe), ("float32", None))
    }
    kept = kept_over_float(recipe, config.batch * config.length, config.width)
    return Contest(entries, facts={"kept over float32": kept})


def adam_contest(side: int) -> Contest:
    gradient = normal(side, side)
    optimizers = {OURS: jq.compress_state(optax.adam(1e-3)), "float32": optax.adam(1e-3)}
    states = {name: optimizer.init(gradient) for name, optimizer in optimizers.items()}
    entries = {
        name: jitted(optimizer.update, gradient, states[name], values=lambda result: result[0])
        for name, optimizer in optimizers.items()
    }
    share = tree_bytes(states[OURS]) / tree_bytes(states["float32"])
    return Contest(entries, facts={"kept over float32": share})


def cases(scope: Scope) -> Iterator[Case]:
    for width in [32] if scope.quick else WIDTHS:
        config = transformer.Config(width, 1 if scope.quick else 2, max(width // 64, 4))
        for recipe in RECIPES[-1:] if scope.quick else RECIPES:
            yield Case(f"{recipe} step, width {width}", None, partial(step_contest, recipe, config))
    yield Case("Adam's update in 8 bits", None, partial(adam_contest, 64 if scope.quick else 2048))
