"""Tensors that no reader took, but without which some weight would be wrong."""

from collections.abc import Collection, Iterator

from jaxquant._io.safetensors.harmless import HARMLESS_TENSORS
from jaxquant._io.safetensors.parts import FP8, Parts

_PARTS_OF_WEIGHTS = (
    *(".qweight", ".qzeros", ".weight_packed", ".weight_scale", "_scale_inv"),
    *(".weight_global_scale", ".global_scale", ".weight.absmax", ".SCB"),
)


def leftover_parts(parts: Parts) -> Iterator[str]:
    """Those whose names or types show that they are part of a quantized weight."""
    yield from (name for name in parts if name.endswith(_PARTS_OF_WEIGHTS))
    yield from parts.weights_of("uint32")


def strays_in(parts: Parts, quantized: Collection[str], has_method: bool) -> Iterator[str]:
    """`quantized` are the names of the weights that were read, and `parts` what is left."""
    yield from leftover_parts(parts)
    # A model may hold plain bytes or 8-bit floats. They are codes if anything lies beside them.
    codes = parts.weights_of("int8", "uint8", *FP8)
    if has_method:
        yield from codes
    weights = {*quantized, *codes}
    modules = {name.removesuffix(".weight") for name in weights}
    for name in parts if weights else ():
        is_harmless = name in weights or name.endswith(("bias", *HARMLESS_TENSORS))
        if not is_harmless and _belongs_to(name, modules, weights):
            yield name


def _belongs_to(name: str, modules: set[str], weights: set[str]) -> bool:
    """Whether it lies within such a module, or is named as in `experts.down_proj_scale`."""
    return any(
        name[:end] in (modules if joint == "." else weights)
        for end, joint in enumerate(name)
        if joint in "._"
    )
