"""`{pattern: scheme}`: which leaves of a tree get which scheme."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._arguments.paths import is_qarray, listed
from jaxquant._types.names import is_float
from jaxquant._types.scheme import as_scheme

LAYER = re.compile(r"(.*)\[(\d+(?:, ?\d+)*)\]", re.DOTALL)  # Of a stack, as in "blocks/up[3]".


def holds_floats(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray):
        return is_float(leaf.dtype) or getattr(leaf.dtype, "kind", None) == "f"
    return is_qarray(leaf)


def is_matrix(leaf: Any, scheme: Any) -> bool:
    """The bias of a convolution may have the shape (channels, 1, 1)."""
    shape = leaf.shape[getattr(scheme, "batch_dims", 0) :]
    return len(shape) == 2 or sum(length != 1 for length in shape) > 1


class Rule(NamedTuple):
    pattern: str
    scheme: Any  # Or what else a weight is given, such as a recipe. None skips it.

    @property
    def skips_vectors(self) -> bool:
        return self.scheme is not None and self.pattern.endswith("*")

    def covers(self, path: str) -> bool:
        # A path may itself hold a character that means something in a glob.
        return path == self.pattern or fnmatchcase(path, self.pattern)

    def matches(self, path: str, leaf: Any) -> bool:
        if not self.covers(path):
            return False
        if self.scheme is None:
            return True
        return holds_floats(leaf) and (not self.skips_vectors or is_matrix(leaf, self.scheme))


def check_rules(name: str, rules: Any, as_scheme: Callable[[Any], Any] = as_scheme) -> list[Rule]:
    if not isinstance(rules, Mapping):
        if rules is None or isinstance(rules, list | tuple):
            raise TypeError(
                f"`{name}` must be a scheme or a dict of patterns and schemes, but is {rules!r}."
            )
        return [Rule("*", as_scheme(rules))]
    for pattern in rules:
        if not isinstance(pattern, str):
            raise TypeError(
                f"The keys of `{name}` must be patterns such as '*/weight', but one is {pattern!r}."
            )
    return [Rule(key, None if value is None else as_scheme(value)) for key, value in rules.items()]


def winning_rules(name: str, rules: list[Rule], leaves: list[tuple[str, Any]]) -> dict[int, Rule]:
    """The first rule that matches each leaf, by the leaf's position."""
    winners: dict[int, Rule] = {}
    for rule in rules:
        matched = [i for i, (path, leaf) in enumerate(leaves) if rule.matches(path, leaf)]
        if not matched:
            raise _no_match(name, rule, listed(p for p, leaf in leaves if holds_floats(leaf)))
        # A final "*" is a default, which may well have nothing left to do.
        if rule.pattern != "*" and winners.keys() >= set(matched):
            raise ValueError(
                f"The pattern {rule.pattern!r} of `{name}` has no effect, because the first match "
                f"wins. Put it before {winners[matched[0]].pattern!r}."
            )
        winners = dict.fromkeys(matched, rule) | winners
    return winners


def _no_match(name: str, rule: Rule, paths: str) -> ValueError:
    start = f"The pattern {rule.pattern!r} of `{name}` matches no"
    if LAYER.fullmatch(rule.pattern):
        paths += ". Only `weights` of `quantize_model` can name one layer of a stack"
    if name != "rules":
        return ValueError(f"{start} weight. The paths of the weights are {paths}.")
    kind = " of two or more axes" if rule.skips_vectors else ""
    return ValueError(
        f"{start} float array{kind}. The paths of the float arrays are {paths}. For a model, "
        f"`jaxquant.quantize_model` needs no rules."
    )
