"""MLX, whose rows are bit streams as ours are.

weight  uint32  [out, in * bits / 32]
scales  float   [out, groups]            Bytes, in the modes with float codes.
biases  float   [out, groups]            The offsets, in the mode "affine".
"""

import numpy as np

from jaxquant._io.safetensors.parts import FLOATS, Parts, Weights
from jaxquant._io.settings import Config, Settings
from jaxquant._io.weights import qarray
from jaxquant._types.formats import Codebook
from jaxquant._types.names import DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

_FLOAT_MODES = {
    "mxfp4": Scheme("mxfp4"),
    "mxfp8": Scheme("mxfp8"),
    "nvfp4": Scheme("float4_e2m1fn", block_size=16, scale_dtype="float8_e4m3fn"),
}
# A `global_scale` is a tensor too, and is refused as one.
_KNOWN = ("mode", "bits", "group_size", "global_scale")


def read_mlx(parts: Parts, config: Config) -> Weights:
    _check_known(config.quantization, parts)
    packed = [name.removesuffix(".weight") for name in parts.weights_of("uint32")]
    for module in sorted({*packed, *parts.stems(".scales")}):
        settings = config.quantization
        # A module's own settings inherit nothing, not even the mode.
        if isinstance(settings.get(module), dict):
            settings = settings.section(module)
        yield f"{module}.weight", _weight(parts, module, settings, config.dtype)


def _check_known(settings: Settings, parts: Parts) -> None:
    """A module's name leads to its own settings, or says whether it was quantized."""
    modules = set()
    for key, value in settings.values.items():
        if value is False or "." in key or key == "lm_head" or f"{key}.weight" in parts:
            modules.add(key)
            if not isinstance(value, bool):
                settings.section(key).check_known(_KNOWN)
    settings.check_known({*_KNOWN, *modules})


def _weight(parts: Parts, module: str, settings: Settings, dtype: np.dtype | None) -> QArray:
    mode = settings.choice("mode", ("affine", *_FLOAT_MODES), "affine")
    if mode == "affine":
        bits = settings.choice("bits", (1, 2, 3, 4, 5, 6, 8), 4)
        format = Codebook([0, 1]) if bits == 1 else f"uint{bits}"
        scheme = Scheme(format, block_size=settings.size("group_size", 64), offset=True, dense=True)
    else:
        scheme = _FLOAT_MODES[mode]
    data = parts.take(f"{module}.weight", ("uint32",)).viewed(np.uint8)
    inputs, remainder = divmod(8 * data.shape[-1], bits := scheme._code_format.bits)
    if remainder:
        raise settings.refusal("bits", f"the rows of {module!r} hold no whole {bits}-bit codes")
    shape = (*data.shape[:-1], inputs)
    if mode == "affine":
        scale = parts.take_groups(f"{module}.scales", FLOATS, scheme, shape)
        offset = parts.take_groups(f"{module}.biases", (scale.dtype.name,), scheme, shape)
        return qarray(scheme, shape, scale.dtype, data, scale, offset)
    scale = parts.take_groups(f"{module}.scales", ("uint8",), scheme, shape)
    dtype = DTYPES["bfloat16"] if dtype is None else dtype
    return qarray(scheme, shape, dtype, data, scale.viewed(scheme.scale_dtype))
