"""compressed-tensors, which llm-compressor writes and vLLM reads.

    pack-quantized        weight_packed  int32  [out, ceil(in * bits / 32)]  Unsigned, in a stream.
    nvfp4-, mxfp4-pack-   weight_packed  uint8  [out, in / 2]
    the others            weight         int8 or float8_e4m3fn  [out, in]

Beside it lie `weight_scale`, and perhaps `weight_shape`, `weight_zero_point` (where it is packed, a
stream along the outputs), `weight_g_idx` and `weight_global_scale`, which divides.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._io import streams
from jaxquant._io.architectures import is_embedding
from jaxquant._io.deferred import Deferred, Stored
from jaxquant._io.safetensors.overrides import first_matches
from jaxquant._io.safetensors.parts import (
    FLOATS,
    FP8,
    Parts,
    Weights,
    described,
    sources_of,
    zero_points,
)
from jaxquant._io.settings import Config, Settings, online_rotation
from jaxquant._io.weights import groups_of, in_groups, integer_codes, qarray
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import E8M0, Scheme
from jaxquant._types.suspect import warn

_KNOWN = ("config_groups", "format", "sparsity_config", "moe_sparsity_config", "transform_config")
_OF_OUR_EXPORTS = {"quant_method", "format", "quantization_status", "config_groups", "ignore"}
_OF_GROUPS = ("targets", "weights", "format")
_OF_WEIGHTS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"),
    *("dynamic", "actorder"),
)
# The first three regroup the inputs. The others only ordered the calibration.
_ORDERS = (True, "group", "dynamic", False, "weight", "static")
_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
)


def read_compressed_tensors(parts: Parts, config: Config) -> Weights:
    settings = config.quantization
    settings.check_known(_KNOWN)
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    settings.section("moe_sparsity_config").choice("method", ("prune",), "prune")
    if rotation := online_rotation(settings):
        if not is_our_export(settings):
            why = "only rotations that are folded into the weights can be read"
            raise rotation.refusal("location", why)
        warn("These weights are rotated. The model must apply its config's `transform_config`.")
    names = {name for name in parts.stems("_scale") if name in parts or f"{name}_packed" in parts}
    names.update(parts.weights_of("int8", *FP8))
    groups = _groups_by_module({name.removesuffix(".weight") for name in names}, settings)
    for name in sorted(names):
        group = groups[name.removesuffix(".weight")]
        format = (group if group.get("format") else settings).choice("format", _FORMATS)
        arguments = group.section("weights")
        if format == "pack-quantized":
            q = _packed_integers(parts, name, arguments, config.dtype)
        else:
            q = _as_stored(parts, name, arguments, config.dtype, "pack" in format)
        yield name, q


def is_our_export(settings: Settings) -> bool:
    """Whether `save_checkpoint` wrote them. The format's own package writes many more keys."""
    if settings.values.keys() - {"dequantize", "transform_config"} != _OF_OUR_EXPORTS:
        return False
    groups = settings.section("config_groups")
    return all(
        group.values.keys() == {*_OF_GROUPS} and group.get("targets") != ["Linear"]
        for group in map(groups.section, groups.values)
    )


def _groups_by_module(modules: set[str], settings: Settings) -> dict[str, Settings]:
    """A target is a module's name, a pattern or a class, and they win in that order."""
    sections, groups = settings.section("config_groups"), dict[str, Settings]()
    for group in map(sections.section, sections.values):
        group.check_known(_OF_GROUPS)
        if group.get("weights"):
            group.section("weights").check_known(_OF_WEIGHTS)
            group.section("weights").choice("dynamic", (False,), False)
            if not isinstance(targets := group.get("targets"), list):
                raise group.refusal("targets", "must be a list")
            for target in targets:
                groups.setdefault(str(target), group)
    patterns = [target[3:] for target in sorted(groups) if target.startswith("re:")]
    matches = first_matches(patterns, modules - groups.keys(), sections.origin)
    classes = sorted(target for target in groups if target[:1].isupper() and "." not in target)
    of_embeddings = [target for target in classes if "Embedding" in target]
    of_others = [target for target in classes if "Embedding" not in target]

    def target_of(module: str) -> str:
        if module in groups or module in matches:
            return module if module in groups else f"re:{matches[module]}"
        if not classes:
            raise ValueError(f"{module!r} is quantized, but no group of the config targets it.")
        return ((of_embeddings if is_embedding(module) else of_others) or classes)[0]

    return {module: groups[target_of(module)] for module in sorted(modules)}


def _scheme(format: Any, arguments: Settings, shape: Shape, **options: Any) -> Scheme:
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    choices = "tensor", "channel", "group", "tensor_group", "block"
    match arguments.choice("strategy", choices, implied):
        case "tensor":
            return Scheme(format, **options)
        case "channel":
            return in_groups(format, shape[-1], shape, **options)
        case "block":
            return Scheme(format, block_size=arguments.sizes("block_structure", 2), **options)
    return Scheme(format, block_size=arguments.size("group_size"), **options)


def _packed_integers(
    parts: Parts, name: str, arguments: Settings, dtype: np.dtype | None
) -> QArray:
    arguments.choice("type", ("int",), "int")
    bits = arguments.choice("num_bits", range(2, 9), 8)
    ndim = parts[f"{name}_packed"].ndim if f"{name}_packed" in parts else 2
    lengths = parts.take(f"{name}_shape", ("int64", "int32"), (ndim,), "the packed weight").part()
    if ndim < 2 or lengths.min() < 1:
        raise ValueError(f"The tensor '{name}_shape' holds {lengths.tolist()}, so is no matrix's.")
    *stack, outputs, inputs = shape = tuple(lengths.tolist())
    is_symmetric = arguments.choice("symmetric", (True, False), True)
    scheme = _scheme(f"{'int' if is_symmetric else 'uint'}{bits}", arguments, shape, dense=True)
    why, groups = described(scheme, shape), groups_of(scheme, shape)
    width = streams.words_for(inputs, bits)
    words = parts.take(f"{name}_packed", ("int32",), (*stack, outputs, width), why)
    scale = parts.take(f"{name}_scale", FLOATS, groups, why)
    zero_point: Deferred | None = None
    if is_symmetric:
        _drop_zero_points(parts, name, arguments)
    elif (zeros := parts.get(f"{name}_zero_point")) is not None and zeros.dtype == np.int8:
        # Only those of rows and of groups are packed.
        zero_point = parts.take(f"{name}_zero_point", ("int8",), groups, why).converted(
            lambda signed: signed.view(np.uint8) + (1 << (bits - 1)), dtype=np.uint8
        )
    else:
        height = streams.words_for(outputs, bits)
        zeros = parts.take(f"{name}_zero_point", ("int32",), (*stack, height, groups[-1]), why)
        zero_point = zero_points(zeros.transposed(), outputs, bits)
    sources = _sources(parts, name, arguments, inputs)
    data = integer_codes(words.viewed(np.uint8), inputs, scheme, sources)
    return qarray(scheme, shape, _float_type(dtype, scale), data, scale, zero_point, None, sources)


def _as_stored(
    parts: Parts, name: str, arguments: Settings, dtype: np.dtype | None, is_fp4: bool
) -> QArray:
    """The formats whose bytes are those of a `QArray`."""
    is_float = arguments.choice("type", ("float",) if is_fp4 else ("int", "float"), "int") != "int"
    if is_float:
        arguments.choice("num_bits", (4 if is_fp4 else 8,), 4 if is_fp4 else 8)
    if is_fp4:
        codes = parts.take(f"{name}_packed", ("uint8",))
        shape, format, bits = (*codes.shape[:-1], 2 * codes.shape[-1]), "float4_e2m1fn", 4
    else:
        codes = parts.take(name, FP8 if is_float else ("int8",))
        shape, format, bits = codes.shape, codes.dtype.name, 8
    scheme = _scheme(format, arguments, shape)
    scale = parts.take_groups(f"{name}_scale", (*FLOATS, "float8_e4m3fn", "uint8"), scheme, shape)
    scale = scale.viewed(E8M0) if scale.dtype == np.uint8 else scale
    zero_point = tensor_scale = None
    if arguments.choice("symmetric", (True,) if is_float else (True, False), True):
        _drop_zero_points(parts, name, arguments)
    else:
        scheme = dataclasses.replace(scheme, symmetric=False)
        zero_point = parts.take_groups(f"{name}_zero_point", ("int8",), scheme, shape)
    if is_fp4 and scale.dtype != E8M0:
        scheme = _scheme("nvfp4", arguments, shape, divide_by_tensor_scale=True)
        ones = (1,) * len(shape)
        tensor_scale = parts.take(f"{name}_global_scale", ("float32",), ones, "nvfp4")
    data: Deferred = codes.viewed(np.uint8) if is_float else codes
    if (sources := _sources(parts, name, arguments, shape[-1])) is not None:
        data = data.converted(streams.ColumnOrder(sources, bits), data.shape[-1])
    dtype = _float_type(dtype, scale)
    return qarray(scheme, shape, dtype, data, scale, zero_point, tensor_scale, sources)


def _drop_zero_points(parts: Parts, name: str, arguments: Settings) -> None:
    """Old releases saved zeros for symmetric weights."""
    zeros = parts.pop(f"{name}_zero_point", None)
    if zeros is not None and zeros.part().any():
        raise arguments.refusal("symmetric", f"the tensor '{name}_zero_point' is not all zeros")


def _sources(parts: Parts, name: str, arguments: Settings, inputs: int) -> np.ndarray | None:
    if arguments.choice("actorder", _ORDERS, False) in _ORDERS[:3] and f"{name}_g_idx" not in parts:
        raise arguments.refusal("actorder", f"the checkpoint lacks the tensor '{name}_g_idx'")
    size = arguments.size("group_size", -1, whole=inputs)
    return sources_of(parts, f"{name}_g_idx", inputs, size)


def _float_type(stated: np.dtype | None, scale: Stored) -> np.dtype:
    if stated is not None:
        return stated
    return scale.dtype if scale.dtype.name in FLOATS else DTYPES["bfloat16"]
