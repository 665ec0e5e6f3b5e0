"""config.json and the files beside it, as people save them."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxquant._checkpoints.folders import Folder
from jaxquant._types.names import DTYPES, VALUE_DTYPES

# Where older tools kept their settings, and the method that each file implies.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
# Those on which the values depend.
_DECISIVE = ("quant_method", "bits", "group_size", "checkpoint_format")


class Settings(NamedTuple):
    """A JSON object whose errors say where it came from."""

    values: dict[str, Any]
    origin: str

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self.refusal(key, f"only {', '.join(map(repr, choices))} can be read")
        return value

    def size(self, key: str, default: int | None = None, *, whole: int | None = None) -> int:
        """A positive integer. -1 stands for `whole`, if there is one."""
        value = self.get(key, default)
        if value == -1 and whole is not None:
            return whole
        if type(value) is not int or value < 1:
            raise self.refusal(key, "must be a positive integer")
        return value

    def sizes(self, key: str, count: int | None = None) -> tuple[int, ...]:
        values = self.get(key)
        is_list = isinstance(values, list) and values and count in (None, len(values))
        if not is_list or any(type(value) is not int or value < 1 for value in values):
            raise self.refusal(key, f"must be a list of {count or 'some'} positive integers")
        return tuple(values)

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.refusal(key, "must be an object")
        return Settings(values, f"`{key}` in {self.origin}")

    def matches(self, pattern: str, name: str) -> bool:
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise ValueError(f"{pattern!r} of {self.origin} is no pattern: {error}.") from None

    def refusal(self, key: str, why: str) -> ValueError:
        found = "missing" if self.get(key) is None else repr(self.values[key])
        return ValueError(f"`{key}` of {self.origin} is {found}, but {why}.")


class Config(NamedTuple):
    model: dict[str, Any]  # All of config.json.
    quantization: Settings  # Empty if there is none.
    dtype: np.dtype | None  # The model's float type, if it states one.


def read_config(folder: Folder) -> Config:
    model = Settings({}, "config.json")
    if "config.json" in folder.names:
        model = read_json(folder, "config.json")
    # A model with several towers may keep these in that of its text.
    towers = [model, model.section("text_config")]
    sections = (
        tower.section(key)
        for tower in towers
        for key in ("quantization_config", "compression_config")
    )
    quantization = next((found for found in sections if found.values), Settings({}, "config.json"))
    # MLX names no method, and may have converted a model that did.
    if isinstance(mlx := model.get("quantization"), dict) and "group_size" in mlx:
        quantization = Settings(mlx | {"quant_method": "mlx"}, "`quantization` in config.json")
    else:
        for name, method in SIDE_FILES.items():
            if name in folder.names and quantization.get("quant_method", method) == method:
                quantization = _merged(quantization, read_json(folder, name), method)
    stated = [tower.get(key) for tower in towers for key in ("dtype", "torch_dtype")]
    dtypes = (dtype for dtype in map(float_type, stated) if dtype is not None)
    return Config(model.values, quantization, next(dtypes, None))


def float_type(name: Any) -> np.dtype | None:
    name = str(name).removeprefix("torch.")
    return DTYPES[name] if name in map(str, VALUE_DTYPES) else None


def read_json(folder: Folder, name: str) -> Settings:
    return parse_json(folder.fetch(name).read_bytes(), name, f"{name!r} of {folder.label!r}")


def parse_json(text: bytes, origin: str, subject: str) -> Settings:
    try:
        # Given bytes, it finds the encoding and skips a BOM.
        values = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{subject} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{subject} must hold a JSON object, but holds {values!r:.40}.")
    return Settings(values, origin)


def _merged(main: Settings, side: Settings, method: str) -> Settings:
    extra = {_OLD_KEYS.get(key, key): value for key, value in side.values.items()}
    for key in _DECISIVE:
        if None not in (main.get(key), extra.get(key)) and main.get(key) != extra[key]:
            raise main.refusal(key, f"{side.origin} says {extra[key]!r}. Correct one of them")
    origin = f"{main.origin} or {side.origin}" if main.values else side.origin
    given = {key: value for key, value in main.values.items() if value is not None}
    return Settings({"quant_method": method} | extra | given, origin)
