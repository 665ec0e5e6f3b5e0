"""From `weights=` to the schemes that each weight of a model may take."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from jaxquant._arguments.paths import listed_by_remark
from jaxquant._interpret.interpreter import Use
from jaxquant._ptq.matrices import FALLBACK, Roles, scheme_for, suitable, template
from jaxquant._ptq.model import Model
from jaxquant._ptq.rules import Rule, check_rules, holds_floats, winning_rules
from jaxquant._ptq.targets import default_weights, writable
from jaxquant._ptq.weights import Weights, find_weights
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.scheme import Scheme, named_axes, spelled
from jaxquant._types.suspect import warn

Choices = dict[int, list[Scheme]]


def check_weights(
    weights: Any, has_budget: bool, target: str | None = None
) -> tuple[list[Rule], dict[str, Any]]:
    """The rules, and what each pattern was given."""
    weights = default_weights(target, has_budget) if weights is None else weights
    given = dict(weights) if isinstance(weights, Mapping) else {"*": weights}
    lists = {key: value for key, value in given.items() if isinstance(value, list | tuple)}
    if lists and not has_budget:
        raise TypeError(f"`weights` may hold a list of schemes only with `bits`: {weights!r}.")
    if has_budget and not (lists and all(lists.values())):
        raise ValueError(
            f"With `bits`, `weights` must hold a list of schemes to choose from: {weights!r}."
        )
    firsts = {key: value[0] for key, value in lists.items()}
    return check_rules("weights", given | firsts, weight_scheme), given


def find_choices(
    model: Model,
    rules: list[Rule],
    given: Mapping[str, Any],
    weights: Weights | None = None,
    target: str | None = None,
) -> tuple[dict[int, Roles], Choices]:
    """One warning names all the arrays that do not get what their rule asks for."""
    roles, tables, missed, *_ = weights = weights or find_weights(model)
    _check_found(model, weights)
    surprises = {
        key: f"floats, as {missed[key]}"
        for key, rule in _first_rules(model, missed, rules).items()
        if rule.scheme
    }
    leaves = [
        (path, _blank(x) if key in roles else None)
        for key, (path, x) in zip(model.keys, model.leaves, strict=True)
    ]
    winning_rules("weights", rules, leaves)  # It refuses a rule that has no effect.
    asked = {}
    for key, rule in _first_rules(model, roles, rules).items():
        if rule.skips_vectors and key in tables:
            # Rows at fixed places are rather the gains of stacked layers.
            if any(use.primitive != "slice" for use in model.matrix_uses[key]):
                surprises[key] = f"floats, as {tables[key]}"
        elif isinstance(given[rule.pattern], list | tuple):
            asked[key] = [weight_scheme(scheme) for scheme in given[rule.pattern]]
        elif rule.scheme:
            asked[key] = [scheme_for(roles[key], given[rule.pattern], rule.pattern == "*")]
            if asked[key][0].format != rule.scheme.format:
                surprises[key] = "int8, as an embedding that is also the output layer"
    choices = (
        _fitting_files(model, roles, asked, target)
        if target
        else _fitting_moves(model, roles, asked)
    )
    for key, own in asked.items():
        if target and own[1:]:
            continue  # A budget takes whatever the format allows.
        if key not in choices:
            surprises[key] = f"floats, as {target} takes it in no other way"
        elif choices[key][0] not in own:
            why = f"{spelled(choices[key][0], 2)}, which is the nearest that {target} holds"
            surprises[key] = why if target else _why_other_groups(choices[key])
    _report(model, surprises)
    return roles, choices


def _fitting_files(model: Model, roles: dict[int, Roles], asked: Choices, target: str) -> Choices:
    found = {
        key: writable(target, own, model.path(key), model.array(key), roles[key])
        for key, own in asked.items()
    }
    return {key: own for key, own in found.items() if own}


def _fitting_moves(model: Model, roles: dict[int, Roles], asked: Choices) -> Choices:
    """Those of each weight's schemes that suit it, or if none does, the nearest that do."""
    rounds = [
        _nearest_suitable(model, roles, {k: own[i] for k, own in asked.items() if own[i:]})
        for i in range(max(map(len, asked.values()), default=0))
    ]
    found = {key: list(dict.fromkeys(each[key] for each in rounds if key in each)) for key in asked}
    return {key: [s for s in own if s in asked[key]] or own for key, own in found.items()}


def _blank(x: Any) -> np.ndarray:
    """An array for rules to match, as that of a checkpoint is only a shape."""
    return np.broadcast_to(np.float32(0), x.shape)


def _check_found(model: Model, weights: Weights) -> None:
    has_values = model.is_lazy or all(holds_floats(model.array(key)) for key in weights.roles)
    if not (weights.roles and has_values):
        raise ValueError(
            "`fn(params, *example_args)` uses no float array of `params` as a weight. The weights "
            "must come first. Each must reach a product, a convolution or a gather with no "
            "arithmetic done on it, and be neither a QArray already nor a shape alone."
        )
    if weights.rival is not None:
        raise ValueError(
            f"`params` is used like a batch, and `example_args[{weights.rival}]` like the weights "
            f"of several layers. The weights must come first, as in `fn(params, *example_args)`. "
            f"If that argument is data, pass each of its arrays as an argument of its own."
        )


def _first_rules(model: Model, keys: Container[int], rules: list[Rule]) -> dict[int, Rule]:
    """For each of these arrays, the first rule that matches any of its paths."""
    leaves = zip(model.keys, model.leaves, strict=True)
    places = [(key, path, _blank(x)) for key, (path, x) in leaves if key in keys]
    found = {key: r for r in reversed(rules) for key, path, x in places if r.matches(path, x)}
    return dict(sorted(found.items()))


def _nearest_suitable(
    model: Model, roles: dict[int, Roles], asked: dict[int, Scheme]
) -> dict[int, Scheme]:
    """A scheme does not suit a weight either if the model's moves would cut its groups."""

    def dequantizing(own: list[Use]) -> set[str]:
        return {use.primitive for use in own if use.kind == "dequantized"}

    arrays, uses = model.matrices, model.matrix_uses
    candidates = {key: suitable(scheme, arrays[key], roles[key]) for key, scheme in asked.items()}
    schemes = {key: next(own) for key, own in candidates.items()}
    while set(schemes.values()) - {FALLBACK}:
        planned = model.uses({k: template(arrays[k], roles[k], s) for k, s in schemes.items()})
        cut = [key for key, own in planned.items() if dequantizing(own) - dequantizing(uses[key])]
        if all(schemes[key] == FALLBACK for key in cut):
            break
        schemes |= {key: next(candidates[key], FALLBACK) for key in cut}
    return schemes


def _why_other_groups(schemes: list[Scheme]) -> str:
    if schemes == [FALLBACK]:
        return "int8, as the scheme's groups would be cut, too short, or bigger than that"
    blocks = {named_axes(scheme, 2)[-1] for scheme in schemes if scheme != FALLBACK}
    return f"blocks of {' or '.join(map(str, sorted(blocks)))}, as longer ones would be cut"


def _report(model: Model, surprises: Mapping[int, str]) -> None:
    if lines := listed_by_remark((model.path(key), surprises[key]) for key in sorted(surprises)):
        warn(
            f"Some arrays do not get what `weights` asks for:\n{lines}A rule in `weights` that "
            f"ends in an array's name settles it: None for floats, 'int8', or a scheme that fits."
        )
