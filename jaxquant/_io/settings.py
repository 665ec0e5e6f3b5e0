"""A model's config.json and the files beside it, and which settings are known to be harmless."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io import text
from jaxquant._io.folders import Folder
from jaxquant._types.names import DTYPES, VALUE_DTYPES

# Where older tools kept their settings, and the method that each file implies.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# Their makers keep their own file beside config.json, under any of these methods.
_WITH_SIDE_FILES = ("gptq", "awq", "fp8", "bitsandbytes", "modelopt")
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}
# Those on which the values depend.
_DECISIVE = ("quant_method", "bits", "group_size", "checkpoint_format", "version", "quant_algo")
# Each reader names the settings that it reads, and refuses any other that is not listed here. Add
# a name only if its makers' loader computes the same weights with it and without.
_NOTES = (
    "quant_method version provider producer meta model_name_or_path model_file_base_name "
    "autoround_version model_free global_compression_ratio quantization_status"
)
# The tensors themselves show that.
_WHICH_MODULES = (
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules lm_head "
    "modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list "
    "module_name_preceding_first_block llm_int8_skip_modules"
)
_CALIBRATION = (
    "dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs damp_percent "
    "damp_auto_increment true_sequential static_groups act_group_aware mse gptaq foem hessian "
    "fallback smooth smoother observer observer_kwargs iters nsamples seqlen lr minmax_lr amp "
    "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "low_gpu_mem_usage scale_dtype zp_dtype"
)
_KERNELS = (
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse "
    "fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference"
)
# A model whose activations stay floats is closer to the original.
_ACTIVATIONS = (
    "activation activation_scheme activation_scale_ub act_per_tensor input_activations "
    "output_activations kv_cache_scheme act_bits act_data_type act_dynamic act_group_size act_sym "
    "static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity"
    " kv_cache_quant_algo"
)
HARMLESS_SETTINGS = frozenset(
    " ".join((_NOTES, _WHICH_MODULES, _CALIBRATION, _KERNELS, _ACTIVATIONS)).split()
)

# What else a quantized module may hold, apart from biases: the ranges of its activations.
HARMLESS_TENSORS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"),
    *("output_scale", "output_zero_point", "output_global_scale"),
    *("activation_scale", "act_scale", "q_scale", "k_scale", "v_scale", "kv_scale"),
)


class Settings(NamedTuple):
    """A JSON object whose errors say where it came from."""

    values: dict[str, Any]
    origin: str

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if value is not None}

    def check_known(self, known: Collection[str]) -> None:
        """Refuses a setting that is neither `known`, nor harmless, nor empty."""
        for key, value in self.given().items():
            if key not in known and key not in HARMLESS_SETTINGS and value not in ({}, []):
                why = "such a setting cannot be read, and may change what the tensors mean"
                raise self.refusal(key, why)

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = _folded(self.get(key, default))
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self.refusal(key, f"only {', '.join(map(repr, choices))} can be read")
        return value

    def size(self, key: str, default: int | None = None, *, whole: int | None = None) -> int:
        """A positive integer. -1 stands for `whole`, if there is one."""
        value = self.get(key, default)
        if value == -1 and whole is not None:
            return whole
        if not _is_size(value):
            raise self.refusal(key, "must be a positive integer below 2^31")
        return value

    def sizes(self, key: str, count: int | None = None) -> tuple[int, ...]:
        values = self.get(key)
        is_list = isinstance(values, list) and values and count in (None, len(values))
        if not is_list or not all(map(_is_size, values)):
            amount = count or "some"
            raise self.refusal(key, f"must be a list of {amount} positive integers below 2^31")
        return tuple(values)

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.refusal(key, "must be an object")
        return Settings(values, f"`{key}` in {self.origin}")

    def refusal(self, key: str, why: str) -> ValueError:
        found = "missing" if self.get(key) is None else text.shown(self.values[key])
        return ValueError(f"`{key}` of {self.origin} is {found}, but {why}.")


class Config(NamedTuple):
    model: dict[str, Any]  # All of config.json.
    quantization: Settings  # Empty if there is none.
    dtype: np.dtype | None  # The model's float type, if it states one.


def read_config(folder: Folder) -> Config:
    model = Settings({}, "config.json")
    if "config.json" in folder.names:
        model = read_json(folder, "config.json")
    towers, quantization = _towers(model), quantization_of(model)
    # MLX names no method, and may have converted a model that did.
    if isinstance(mlx := model.get("quantization"), dict) and "group_size" in mlx:
        quantization = Settings({"quant_method": "mlx"} | mlx, "`quantization` in config.json")
    else:
        for name, method in SIDE_FILES.items():
            stated = _folded(quantization.get("quant_method", method))
            if name in folder.names and stated in _WITH_SIDE_FILES:
                side = read_json(folder, name)
                if method == "modelopt" and side.get("quantization"):
                    side = side.section("quantization")
                if stated in (method, _folded(side.get("quant_method"))):
                    quantization = _merged(quantization, side, stated)
    names = [tower.get(key) for tower in towers for key in ("dtype", "torch_dtype")]
    dtypes = (dtype for dtype in map(float_type, names) if dtype is not None)
    return Config(model.values, quantization, next(dtypes, None))


def quantization_of(model: Settings) -> Settings:
    keys = "quantization_config", "compression_config"
    sections = (tower.section(key) for tower in _towers(model) for key in keys)
    return next((found for found in sections if found.values), Settings({}, model.origin))


def _towers(model: Settings) -> list[Settings]:
    """A model with several towers may keep its settings in that of its text."""
    return [model, model.section("text_config")]


def float_type(name: Any) -> np.dtype | None:
    name = str(name).removeprefix("torch.")
    return DTYPES[name] if name in map(str, VALUE_DTYPES) else None


def read_json(folder: Folder, name: str) -> Settings:
    return Settings(text.read_json(folder.fetch(name), f"{name!r} of {folder.label!r}"), name)


def _merged(main: Settings, side: Settings, method: str) -> Settings:
    given, extra = by_usual_keys(main), by_usual_keys(side)
    for key in _DECISIVE:
        # Under GPTQ, `version` may be the package's.
        counts = key != "version" or method == "awq"
        if counts and key in given and key in extra and _folded(given[key]) != _folded(extra[key]):
            main = main._replace(values=given)
            raise main.refusal(
                key, f"{side.origin} says {text.shown(extra[key])}. Correct one of them"
            )
    origin = f"{main.origin} or {side.origin}" if main.values else side.origin
    return Settings({"quant_method": method} | extra | given, origin)


def by_usual_keys(settings: Settings) -> dict[str, Any]:
    given = settings.given()
    for key, usual in _SYNONYMS.items():
        if key in given and _folded(given.setdefault(usual, given[key])) != _folded(given[key]):
            raise settings.refusal(key, f"`{usual}` is {text.shown(given[usual])}")
    return {key: value for key, value in given.items() if key not in _SYNONYMS}


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def online_rotation(settings: Settings) -> Settings | None:
    """Finds a rotation in `transform_config` that is not folded into the weights."""
    transforms = settings.section("transform_config").section("config_groups")
    for transform in map(transforms.section, transforms.values):
        if not isinstance(uses := transform.get("apply", []), list):
            raise transform.refusal("apply", "must be a list")
        for use in uses:
            rotation = Settings({"apply": use}, transform.origin).section("apply")
            if rotation.get("location") not in ("weight_input", "weight_output"):
                return rotation
    return None
