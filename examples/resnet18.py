"""Runs ResNet-18, written in stock Flax NNX layers, with int8 weights and activations.

Some photographs fix the ranges of the activations, and others show how well it agrees with float32.
The first run downloads 47 MB. Needs `pip install ".[examples]"`.
"""

import argparse
import json
import statistics
import timeit
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxquant as jq

REPOSITORY = "timm/resnet18.a1_in1k"
REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
# That repository does not name ImageNet's classes. This one does.
LABELS_REPOSITORY = "microsoft/resnet-50"
LABELS_REVISION = "34c2154c194f829b11125337b98c8f5f9965ff19"
# The channels after the stem, and after each block.
WIDTHS = (64, 64, 64, 128, 128, 256, 256, 512, 512)
SIDE = 224
# With data, a scheme that has one scale gives each layer's input a static range.
STATIC = jq.Scheme("int8", symmetric=False)
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# These come with scikit-image.
PHOTOGRAPHS = Path(skimage.data.__file__).parent
CALIBRATION = ["astronaut.png", "brick.png", "ihc.png", "rocket.jpg"]
TEST = ["camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png"]


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.first = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.second(nnx.relu(self.first(x)))
        return nnx.relu(change + (self.shortcut(x) if self.shortcut else x))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, widths: tuple[int, ...] = WIDTHS) -> None:
        self.stem = ConvNorm(3, widths[0], 7, 2, rngs)
        self.blocks = nnx.List(Block(*pair, rngs) for pair in pairwise(widths))
        self.head = nnx.Linear(widths[-1], 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """The logits of (batch, height, width, 3)."""
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def classify(model: ResNet18, images: jax.Array) -> jax.Array:
    return model(images)


def fill(layer: ConvNorm, tensors: dict[str, np.ndarray], conv: str, norm: str) -> None:
    layer.conv.kernel.set_value(jnp.asarray(tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)))
    names = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    for ours, theirs in names.items():
        getattr(layer.norm, ours).set_value(jnp.asarray(tensors[f"{norm}.{theirs}"]))


def load_model() -> ResNet18:
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    fill(model.stem, tensors, "conv1", "bn1")
    for index, block in enumerate(model.blocks):
        name = f"layer{index // 2 + 1}.{index % 2}"
        fill(block.first, tensors, f"{name}.conv1", f"{name}.bn1")
        fill(block.second, tensors, f"{name}.conv2", f"{name}.bn2")
        if block.shortcut:
            fill(block.shortcut, tensors, f"{name}.downsample.0", f"{name}.downsample.1")
    model.head.kernel.set_value(jnp.asarray(tensors["fc.weight"].T))
    model.head.bias.set_value(jnp.asarray(tensors["fc.bias"]))
    return model


def load_labels() -> list[str]:
    file = Path(hf_hub_download(LABELS_REPOSITORY, "config.json", revision=LABELS_REVISION))
    names = json.loads(file.read_text(encoding="utf-8"))["id2label"]
    return [names[str(index)].partition(",")[0] for index in range(len(names))]


def views(file: Path) -> np.ndarray:
    """A batch of eight: the photograph's middle square, three closer crops, and their mirrors."""
    with Image.open(file) as image:
        colour = image.convert("RGB")
    crops = [ImageOps.fit(colour, (SIDE, SIDE), bleed=margin) for margin in (0, 0.05, 0.1, 0.2)]
    pixels = np.float32(crops + [ImageOps.mirror(crop) for crop in crops]) / 255
    return (pixels - MEAN) / DEVIATION


def calibration_batches() -> list[tuple[np.ndarray]]:
    return [(views(PHOTOGRAPHS / name),) for name in CALIBRATION]


def median_milliseconds(run: Callable[..., jax.Array], model: ResNet18, images: jax.Array) -> float:
    seconds = timeit.repeat(lambda: run(model, images).block_until_ready(), number=1, repeat=3)
    return 1e3 * statistics.median(seconds) / len(images)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photographs", nargs="*", type=Path, help="default: four of scikit-image's")
    add("--dynamic", action="store_true", help="find the activations' ranges anew in each call")
    arguments = parser.parse_args()
    if missing := [file for file in arguments.photographs if not file.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    files = arguments.photographs or [PHOTOGRAPHS / name for name in TEST]
    model, labels, batches = load_model(), load_labels(), [views(file) for file in files]

    ranges = {} if arguments.dynamic else {"activations": STATIC, "data": calibration_batches()}
    small = jq.quantize_model(classify, model, batches[0], weights="int8", **ranges)
    print(jq.explain(classify, small, batches[0], activations="int8"), end="\n\n")
    # Strict, so that a weight that would be dequantized is an error.
    on_kernels = jq.quantized(classify, activations="int8", strict=True)

    runs = {"float32": (jax.jit(classify), model), "int8": (jax.jit(on_kernels), small)}
    # The probabilities of each, as (photographs, views, classes).
    exact, rounded = (
        np.stack([jax.nn.softmax(run(weights, batch)) for batch in batches])
        for run, weights in runs.values()
    )
    print(f"{'':<22}{'float32':<26}int8")
    for file, *shares in zip(files, exact[:, 0], rounded[:, 0], strict=True):
        first, second = (f"{share.max():>4.0%} {labels[share.argmax()]}" for share in shares)
        print(f"{file.name:<22}{first:<26}{second}")
    agreed = exact.argmax(-1) == rounded.argmax(-1)
    print(f"\nThey choose the same class for {agreed.sum()} of {agreed.size} crops.\n")

    print(f"{'':<8}{'MB':>8}{'ms an image':>14}")
    for name, (run, weights) in runs.items():
        megabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) / 1e6
        print(f"{name:<8}{megabytes:>8.1f}{median_milliseconds(run, weights, batches[0]):>14.1f}")


if __name__ == "__main__":
    main()
