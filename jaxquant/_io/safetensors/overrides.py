"""The settings of single modules: GPTQModel's `dynamic`, and AutoRound's `extra_config`.

Their regular expressions come from a file, so they are matched in bounded time and memory.
"""

import math
import re
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxquant._io.settings import Settings, by_usual_keys
from jaxquant._io.text import shown

# What GPTQModel and AutoRound write under every method.
_SHARED = (
    *("method", "bits", "group_size", "sym", "desc_act", "checkpoint_format"),
    *("pack_dtype", "data_type", "dynamic", "extra_config"),
)
Choices = Mapping[str, tuple[Any, ...]]
# In characters, with its repeats written out.
LONGEST_PATTERN = 100_000
# Of the processor's time. A real match takes microseconds.
MATCH_SECONDS = 1.0
ALL_SECONDS, SECONDS_A_MODULE = 5.0, 0.005

_ONE_NAME = re.compile(r"\^?((?:\w|\\[.-])++)\$")
_COUNT = re.compile(r"\{(\d{0,6}),?\d{0,6}\}")
# Repeats of more than one character, which multiply where they nest.
_OF_GROUP = re.compile(rf"(?<![\w.\]])(?:\+|{_COUNT.pattern})")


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


def first_matches(patterns: Iterable[str], modules: Collection[str], origin: str) -> dict[str, str]:
    """For each module whose name a pattern matches from its start, the first that does."""
    seconds = ALL_SECONDS + SECONDS_A_MODULE * len(modules)
    deadline = time.thread_time() + seconds
    left, found = set(modules), {}
    for pattern in patterns:
        if not left:
            break
        # Some configs have such a pattern for each module, so the search would be quadratic.
        if name := _ONE_NAME.fullmatch(pattern):
            matched = {name[1].replace("\\", "")} & left
        else:
            matched = _matched(pattern, left, deadline, f"{shown(pattern)} of {origin}")
        found.update(dict.fromkeys(matched, pattern))
        left -= matched
    return found


def _matched(pattern: str, modules: set[str], deadline: float, subject: str) -> set[str]:
    compiled, matched = _compiled(pattern, subject), set()
    try:
        for module in modules:
            if time.thread_time() > deadline:
                raise TimeoutError
            if compiled.match(module, timeout=MATCH_SECONDS):
                matched.add(module)
    except TimeoutError:
        raise ValueError(f"{subject} takes too long to match the names of the modules.") from None
    return matched


def _compiled(pattern: str, subject: str) -> Any:
    """`re` has no timeout. `regex` has one, but writes out each repeat when it compiles."""
    import regex  # type: ignore[import-untyped]

    if len(pattern) > LONGEST_PATTERN or _written_out(pattern) > LONGEST_PATTERN:
        raise ValueError(
            f"{subject} is too long. With its repeats written out, a pattern may have "
            f"{LONGEST_PATTERN:,} characters."
        )
    if "{" in _COUNT.sub("", pattern):
        raise ValueError(f"{subject} is no pattern: a brace must hold a count of up to six digits.")
    try:
        # The makers' syntax, which has none of the recursion and fuzzy matches of `regex`.
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, RecursionError) as error:
        raise ValueError(f"{subject} is no pattern: {error}.") from None


def _written_out(pattern: str) -> float:
    """An upper bound on its length."""
    copies = math.prod(float(count or 1) + 1 for count in _OF_GROUP.findall(pattern))
    counts = _COUNT.findall(_OF_GROUP.sub("", pattern))
    return copies * (len(pattern) + sum(int(count or 0) for count in counts))
