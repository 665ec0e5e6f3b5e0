"""The held-out loss that a small transformer reaches in each way of training, beside float32.

python -m benchmarks.convergence fp8 nvfp4 adam8 --seeds 3
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks.suites.recipes import RECIPES
from examples import transformer

PRESETS = {name: jq.Recipe.preset(name) for name in RECIPES}
PRESETS["nvfp4-nearest"] = jq.Recipe(*[jq.Scheme("nvfp4", scale_rule="search")] * 3)
PRESETS["nvfp4-tiles"] = jq.Recipe.preset(
    "nvfp4", weights=jq.Scheme("nvfp4", block_size=(16, 16)), activations="nvfp4"
)
PRESETS["nvfp4-tiles-backward"] = dataclasses.replace(PRESETS["nvfp4-tiles"], forward=(None, None))
WAYS = (*PRESETS, "adam8")
HELD_OUT_BATCHES = 64


def held_out_losses(
    way: str, config: transformer.Config, steps: int, seeds: int, skipped: list[str]
) -> np.ndarray:
    """For each seed: with the forward pass that was trained, and with the weights in float32."""
    in_floats, optimizer = partial(transformer.loss, config), transformer.adamw(steps)

    def loss_at(key: jax.Array) -> Callable[..., jax.Array]:
        if way not in PRESETS:
            return in_floats
        recipe = dataclasses.replace(PRESETS[way], rules=dict.fromkeys(skipped))
        return jq.fake_quantized(in_floats, recipe, key=key)

    @jax.jit
    def scores(params: Any, data: jax.Array) -> list[jax.Array]:
        losses = loss_at(jax.random.key(0)), in_floats
        return [jax.lax.map(partial(loss, params), data).mean() for loss in losses]

    train = transformer.trainer(
        loss_at, jq.compress_state(optimizer) if way == "adam8" else optimizer
    )
    held_out, results = transformer.batches(config, HELD_OUT_BATCHES, 0, held_out=True), []
    for seed in range(seeds):
        start, key = jax.random.split(jax.random.key(seed))
        data = transformer.batches(config, steps, seed)
        results.append(scores(train(transformer.initial(config, start), data, key)[0], held_out))
    return np.array(results).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ways", nargs="*", metavar="WAY", help=f"any of {', '.join(WAYS)} (default: all)")
    add("--steps", type=int, default=1500, help="(default: 1500)")
    add("--seeds", type=int, default=3, help="(default: 3)")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="weights that stay float32")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"there is no way {min(unknown)!r}; the choices are {', '.join(WAYS)}")

    options = transformer.Config(), arguments.steps, arguments.seeds, arguments.skip
    floats = held_out_losses("float32", *options)[0]
    print(
        "| Way | Loss | Over float32 | For each seed | Its weights in float32 |\n"
        + "|---" * 5
        + "|"
    )
    print(f"| float32 | {floats.mean():.4f} | | {', '.join(map('{:.4f}'.format, floats))} | |")
    for way in arguments.ways or WAYS:
        own, unrounded = held_out_losses(way, *options)
        each = ", ".join(map("{:+.2%}".format, own / floats - 1))
        over, without = (losses.mean() / floats.mean() - 1 for losses in (own, unrounded))
        print(f"| {way} | {own.mean():.4f} | {over:+.2%} | {each} | {without:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
