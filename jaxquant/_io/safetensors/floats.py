"""Weights whose codes are small floats. Their bytes are already those of a `QArray`.

FP8, as DeepSeek and Qwen publish it. The scale multiplies, except in GPTQModel's files:

    weight            fp8      [out, in]
    weight_scale_inv  float32  [ceil(out / 128), ceil(in / 128)]

ModelOpt's NVFP4. Its FP8 has `weight` and `weight_scale`, for the tensor or each row:

    weight            uint8    [out, in / 2]
    weight_scale      fp8      [out, in / 16]
    weight_scale_2    float32  []

The MXFP4 experts of gpt-oss:

    down_proj_blocks  uint8    [experts, out, in / 32, 16]    Two e2m1 codes in each byte.
    down_proj_scales  uint8    [experts, out, in / 32]        e8m0
"""

import math

import numpy as np

from jaxquant._io.architectures import in_float_shape
from jaxquant._io.deferred import Deferred, computed
from jaxquant._io.safetensors.overrides import settings_by_module
from jaxquant._io.safetensors.parts import FLOATS, FP8, Parts, Weights
from jaxquant._io.settings import Config, Settings
from jaxquant._io.weights import qarray
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPES, FLOAT32
from jaxquant._types.scheme import E8M0, Scheme

# The type of the codes and the shape of the scales say what the first two do.
_KNOWN = ("fmt", "weight_per_tensor", "weight_block_size")
_OF_GPTQMODEL = {
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
}
_CHOICES = {
    **_OF_GPTQMODEL,
    **dict.fromkeys(("expert_dtype", "store_dtype"), ("fp8",)),
    "scale_fmt": ("float", "ue8m0"),
}
_OF_MODELOPT = ("quant_algo", "group_size", "config_groups", "quantized_layers")
_FP8_ALGORITHMS = ("fp8", "fp8_per_channel_per_token")
_MODELOPT_ALGORITHMS = (*_FP8_ALGORITHMS, "nvfp4", "w4a16_nvfp4")


def read_fp8(parts: Parts, config: Config) -> Weights:
    names = {name for name, tensor in parts.items() if tensor.dtype.name in FP8}
    names.update(parts.stems("_scale_inv"))
    modules = {name: name.removesuffix(".weight") for name in sorted(names)}
    by_module = settings_by_module(config.quantization, modules.values(), _KNOWN, _CHOICES)
    dtype = FLOAT32 if config.dtype is None else config.dtype
    for name, module in modules.items():
        codes, settings = parts.take(name, FP8), by_module[module]
        scale_name = f"{name}_scale" if f"{name}_scale" in parts else f"{name}_scale_inv"
        scales = parts[scale_name].shape if scale_name in parts else ()
        scheme = _scheme(codes, scales, settings)
        scale: Deferred = parts.take_groups(
            scale_name, (*FLOATS, "float8_e8m0fnu"), scheme, codes.shape
        )
        if is_gptqmodel := any(map(settings.get, _OF_GPTQMODEL)):
            scale = _inverted(scale, scale_name, settings)
        q = qarray(scheme, codes.shape, dtype, codes.viewed(np.uint8), scale)
        yield name, in_float_shape(module, q, config) if is_gptqmodel else q


def _scheme(codes: Deferred, scales: Shape, settings: Settings) -> Scheme:
    implied = "row" if settings.get("weight_block_size") is None else "block"
    # The shapes alone cannot tell the tile, since those at the edges may be short.
    if settings.choice("weight_scale_method", _CHOICES["weight_scale_method"], implied) == "block":
        return Scheme(codes.dtype, block_size=settings.sizes("weight_block_size", 2))
    # FBGEMM's experts are (in, out), and some have a scale for each column.
    if len(scales) == codes.ndim and scales[-2:] == (1, codes.shape[-1]) and scales[-1] > 1:
        return Scheme(codes.dtype, axis=(*range(codes.ndim - 2), codes.ndim - 1))
    # One scale, one for each expert, or one for each row.
    count = math.prod(scales)
    axes = 0 if count == 1 else codes.ndim - 1 - (count == math.prod(codes.shape[:-2]))
    return Scheme(codes.dtype, axis=tuple(range(axes)))


def _inverted(scale: Deferred, name: str, settings: Settings) -> Deferred:
    divisors = scale.part().astype(FLOAT32)
    if not name.endswith("_inv") or not divisors.min() > 0 or divisors.max() < 1:
        raise ValueError(
            f"{settings.origin} says that the tensor {name!r} divides, but it holds no positive "
            f"divisors that reach 1. GPTQModel multiplies by such on a CPU and divides on a GPU."
        )
    return computed(scale.shape, FLOAT32, lambda: 1 / scale.part().astype(FLOAT32))


def read_modelopt(parts: Parts, config: Config) -> Weights:
    settings = config.quantization
    settings.check_known(_OF_MODELOPT)
    # It has no algorithm if only the cache is quantized.
    algorithm = settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "mixed_precision", None))
    layers = settings.section("quantized_layers")
    for layer in map(layers.section, layers.values):
        layer.choice("quant_algo", _MODELOPT_ALGORITHMS)
        layer.check_known(_OF_MODELOPT)
    dtype = DTYPES["bfloat16"] if config.dtype is None else config.dtype
    for name in parts.stems("weight_scale"):
        # Llama 4's and gpt-oss's are packed along their first axis, and no tensor says so.
        if (name := f"{name}weight") not in parts or parts[name].ndim != 2:
            raise ValueError(
                f"The tensor '{name}_scale' has no matrix {name!r} beside it. ModelOpt's experts "
                f"cannot be read where they are stored as one stack."
            )
        is_mixed_fp8 = algorithm == "mixed_precision" and parts[name].dtype != np.uint8
        if algorithm in _FP8_ALGORITHMS or is_mixed_fp8:
            codes = parts.take(name, ("float8_e4m3fn",))
            scheme = _scheme(codes, parts[f"{name}_scale"].shape, settings)
            scale = parts.take_groups(f"{name}_scale", FLOATS, scheme, codes.shape)
            yield name, qarray(scheme, codes.shape, dtype, codes.viewed(np.uint8), scale)
        else:
            codes = parts.take(name, ("uint8",))
            shape = codes.shape[0], 2 * codes.shape[1]
            scheme = Scheme("nvfp4", block_size=settings.size("group_size", 16))
            scale = parts.take_groups(f"{name}_scale", ("float8_e4m3fn",), scheme, shape)
            factor = parts.take(f"{name}_scale_2", ("float32",), (1, 1), "nvfp4")
            yield name, qarray(scheme, shape, dtype, codes, scale, None, factor)


def read_mxfp4(parts: Parts, config: Config) -> Weights:
    config.quantization.check_known(())
    dtype = DTYPES["bfloat16"] if config.dtype is None else config.dtype
    # transformers joins the names with "_", and OpenAI's own files with ".".
    for joint in "_.":
        for name in dict.fromkeys(parts.stems(f"{joint}blocks") + parts.stems(f"{joint}scales")):
            scale = parts.take(f"{name}{joint}scales", ("uint8",))
            why = f"MXFP4 with scales of shape {scale.shape}"
            blocks = parts.take(f"{name}{joint}blocks", ("uint8",), (*scale.shape, 16), why)
            *rows, count = scale.shape
            data = blocks.viewed(blocks.dtype, (*rows, 16 * count))
            q = qarray(Scheme("mxfp4"), (*rows, 32 * count), dtype, data, scale.viewed(E8M0))
            # In transformers the float model's experts are [experts, in, out].
            yield name, q.mT if joint == "_" else q
