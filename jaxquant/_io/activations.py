"""An export holds only weights, so it is refused if it would lose how activations are quantized.

llama.cpp itself rounds the inputs of quantized layers to blocks of int8, as they come. So GGUF
loses nothing of a model that asks for just that.
"""

from collections.abc import Collection, Mapping
from typing import Any

from jaxquant._arguments.paths import listed
from jaxquant._io.safetensors.config import Settings, quantization_of
from jaxquant._types.model_schemes import activation_scheme
from jaxquant._types.rotated import RotatedQArray
from jaxquant._types.with_activations import QArrayWithActivations

_TENSORS = (".input_scale", ".input_zero_point", ".input_global_scale")
_SETTINGS = ("input_activations", "output_activations", "kv_cache_scheme", "activation_scheme")
_DYNAMIC_INT8 = {"type": "int", "num_bits": 8, "dynamic": True}


def checked_weight(name: str, tensor: Any, format: str) -> Any:
    if not isinstance(tensor, QArrayWithActivations):
        return tensor
    is_static, is_rotated = tensor.input_low is not None, isinstance(tensor, RotatedQArray)
    is_int8 = activation_scheme(tensor.activations) == activation_scheme("int8")
    if format == "gguf" and is_int8 and not is_static and not is_rotated:
        return tensor
    choice = ' or with "int8", as llama.cpp runs it' if format == "gguf" else ""
    raise ValueError(
        f"{name!r} has {'static ' * is_static}activations={tensor.activations!r}"
        f"{' and a rotation of its inputs' * is_rotated}, which an export would lose. Quantize the "
        f"model without `activations`{choice}, or store it with `jaxquant.save`."
    )


def check_settings(names: Collection[str], metadata: Mapping[str, Any], format: str) -> None:
    """Another tool's checkpoint keeps them in its config, and in tensors of their own."""
    settings = quantization_of(Settings(dict(metadata), "`metadata`"))
    groups = settings.section("config_groups")
    places = [settings, *map(groups.section, groups.values)]

    def is_lost(place: Settings, key: str) -> bool:
        may_stay = format == "gguf" and key == "input_activations"
        stays = may_stay and _DYNAMIC_INT8.items() <= place.section(key).values.items()
        return bool(place.get(key)) and not stays

    found = [key for key in _SETTINGS if any(is_lost(place, key) for place in places)]
    if found := found + [name for name in names if name.endswith(_TENSORS)]:
        raise ValueError(
            f"The model quantizes its activations, which an export would lose: {listed(found)}. "
            f"To export only its weights, call `save_checkpoint` without these."
        )
