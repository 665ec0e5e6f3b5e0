"""Argument checks whose errors name the argument, its value and the choices."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np


def check_choice(name: str, value: Any, choices: Collection[str], *others: str) -> str:
    """`others` describe the legal values that are not strings, which the caller has handled."""
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        listed = " or ".join([", ".join(map(repr, choices)), *others])
        raise error(f"`{name}` must be one of {listed}, but is {value!r}.")
    return value


def check_integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, but is {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")
    return operator.index(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but is {value!r}.")
    return bool(value)
