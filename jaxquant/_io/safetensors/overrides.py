"""The settings of single modules: GPTQModel's `dynamic`, and AutoRound's `extra_config`."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxquant._io.safetensors.config import Settings, by_usual_keys
from jaxquant._io.safetensors.patterns import first_matches

# What GPTQModel and AutoRound write under every method.
_SHARED = (
    *("method", "bits", "group_size", "sym", "desc_act", "checkpoint_format"),
    *("pack_dtype", "data_type", "dynamic", "extra_config"),
)
Choices = Mapping[str, tuple[Any, ...]]


def settings_by_module(
    settings: Settings, modules: Collection[str], known: Collection[str], choices: Choices
) -> dict[str, Settings]:
    """Refuses settings that are not `known`, other than those that have one of their `choices`."""
    known = {*_SHARED, *known, *choices}
    choices = {"method": (str(settings.get("quant_method")).lower(),), **choices}
    settings = _checked(settings, known, choices)
    chosen = dict.fromkeys(modules, settings)
    for overrides in _dynamic(settings, modules), _extra(settings, modules):
        for module, own in overrides.items():
            values = chosen[module].values | _checked(own, known, choices).values
            chosen[module] = Settings(values, f"{own.origin} and the settings around it")
    return chosen


def _checked(settings: Settings, known: Collection[str], choices: Choices) -> Settings:
    for key, values in choices.items():
        settings.choice(key, values, values[0])
    settings = settings._replace(values=by_usual_keys(settings))
    settings.check_known(known)
    return settings


def _dynamic(settings: Settings, modules: Collection[str]) -> dict[str, Settings]:
    """The first pattern that matches wins. Those after "-:" name what stayed floats."""
    dynamic = settings.section("dynamic")
    keys: dict[str, str] = {}
    for key in dynamic.values:
        if not key.startswith("-:"):
            keys.setdefault(key.removeprefix("+:"), key)
    matches = first_matches(keys, modules, dynamic.origin)
    return {module: dynamic.section(keys[pattern]) for module, pattern in matches.items()}


def _extra(settings: Settings, modules: Collection[str]) -> dict[str, Settings]:
    """A module's name wins. Any other key is a pattern, which may match anywhere in a name."""
    extra, names = settings.section("extra_config"), set(modules)
    sections = {key: extra.section(key) for key in extra.values}
    patterns = {
        f".*?(?:{key})": section
        for key, section in sections.items()
        if key not in names and section.values and section.get("bits") not in (16, 32)
    }
    matches = first_matches(patterns, names - sections.keys(), extra.origin)
    named = {module: sections[module] for module in modules if module in sections}
    return named | {module: patterns[pattern] for module, pattern in matches.items()}
