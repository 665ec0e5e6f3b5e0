"""ResNet-50, from the layers of the examples' ResNet-18."""

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from examples.resnet18 import ConvNorm, ResNet18, fill

REPOSITORY, REVISION = "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"
# The stage of each block, and its place there.
BLOCKS = [(stage, i) for stage, count in enumerate((3, 4, 6, 3)) for i in range(count)]


class Bottleneck(nnx.Module):
    def __init__(self, stage: int, index: int, rngs: nnx.Rngs) -> None:
        width, stride = 64 << stage, 2 if stage and not index else 1
        inputs = 4 * width if index else stride * width
        self.first = ConvNorm(inputs, width, 1, 1, rngs)
        self.second = ConvNorm(width, width, 3, stride, rngs)
        self.third = ConvNorm(width, 4 * width, 1, 1, rngs)
        self.shortcut = None if index else ConvNorm(inputs, 4 * width, 1, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.third(nnx.relu(self.second(nnx.relu(self.first(x)))))
        return nnx.relu(change + (self.shortcut(x) if self.shortcut else x))


class ResNet50(ResNet18):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, 64, 7, 2, rngs)
        self.blocks = nnx.List(Bottleneck(*place, rngs) for place in BLOCKS)
        self.head = nnx.Linear(2048, 1000, rngs=rngs)


def load_model() -> ResNet50:
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    model = nnx.eval_shape(lambda: ResNet50(nnx.Rngs(0)))
    fill(model.stem, tensors, "conv1", "bn1")
    for (stage, index), block in zip(BLOCKS, model.blocks, strict=True):
        name = f"layer{stage + 1}.{index}"
        for i, layer in enumerate((block.first, block.second, block.third), 1):
            fill(layer, tensors, f"{name}.conv{i}", f"{name}.bn{i}")
        if block.shortcut:
            fill(block.shortcut, tensors, f"{name}.downsample.0", f"{name}.downsample.1")
    model.head.kernel.set_value(jnp.asarray(tensors["fc.weight"].T))
    model.head.bias.set_value(jnp.asarray(tensors["fc.bias"]))
    return model
