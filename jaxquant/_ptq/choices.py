"""From `weights=` to the schemes that each weight of a model may take."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jaxquant._arguments.paths import listed
from jaxquant._interpret.interpreter import Use
from jaxquant._ptq.matrices import FALLBACK, outline, scheme_for, suitable
from jaxquant._ptq.models import Model
from jaxquant._ptq.roles import Roles
from jaxquant._ptq.rules import Rule, check_rules
from jaxquant._ptq.weights import doubtful_tables, find_weights, missed_weights
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.scheme import Scheme, named_axes
from jaxquant._types.suspect import warn

# All have fast kernels, and GGUF holds them where their blocks divide the inputs.
_DEFAULT_CHOICES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_0", "q6_k", "q8_0")


def check_weights(weights: Any, has_budget: bool) -> tuple[list[Rule], dict[str, Any]]:
    """The rules, and what each pattern was given."""
    if weights is None:
        weights = _DEFAULT_CHOICES if has_budget else "int8"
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
    model: Model, rules: list[Rule], given: Mapping[str, Any]
) -> tuple[dict[int, Roles], dict[int, list[Scheme]]]:
    """One warning names all the arrays that do not get what their rule asks for."""
    roles = find_weights(model)
    tables = doubtful_tables(model, roles)
    surprises = {
        key: why
        for key, why in missed_weights(model, roles).items()
        if (rule := model.first_rule(key, rules)) and rule.scheme
    }
    asked = {}
    for key, rule in model.rules_of(roles, rules).items():
        if rule.spares_vectors and key in tables:
            # Rows at fixed places are rather the gains of stacked layers.
            if any(use.primitive != "slice" for use in model.matrix_uses[key]):
                surprises[key] = tables[key]
        elif isinstance(given[rule.pattern], list | tuple):
            asked[key] = [weight_scheme(scheme) for scheme in given[rule.pattern]]
        elif rule.scheme:
            asked[key] = [scheme_for(roles[key], given[rule.pattern], rule.pattern == "*")]
            if asked[key][0].format != rule.scheme.format:
                surprises[key] = "int8, as an embedding that is also the output layer"
    rounds = [
        _nearest_suitable(model, roles, {k: own[i] for k, own in asked.items() if own[i:]})
        for i in range(max(map(len, asked.values()), default=0))
    ]
    choices = {}
    for key, own in asked.items():
        found = list(dict.fromkeys(schemes[key] for schemes in rounds if key in schemes))
        choices[key] = [scheme for scheme in found if scheme in own] or found
        if choices[key][0] not in own:
            surprises[key] = _why_other_groups(found)
    _report(model, surprises)
    return roles, choices


def _nearest_suitable(
    model: Model, roles: dict[int, Roles], asked: dict[int, Scheme]
) -> dict[int, Scheme]:
    """A scheme does not suit a weight either if the model's moves would cut its groups."""

    def dequantizing(own: list[Use]) -> set[str]:
        return {use.primitive for use in own if use.kind == "dequantized"}

    arrays, uses = model.matrices(), model.matrix_uses
    candidates = {key: suitable(scheme, arrays[key], roles[key]) for key, scheme in asked.items()}
    schemes = {key: next(own) for key, own in candidates.items()}
    while set(schemes.values()) - {FALLBACK}:
        planned = model.uses({k: outline(arrays[k], roles[k], s) for k, s in schemes.items()})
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
    paths = defaultdict(list)
    for key, why in sorted(surprises.items()):
        paths[why].append(model.path(key) or "params")
    if paths:
        lines = "".join(f"  {listed(own)}: {why}.\n" for why, own in paths.items())
        warn(
            f"Some arrays do not get what `weights` asks for:\n{lines}A rule in `weights` that "
            f"ends in an array's name settles it: None for floats, 'int8', or a scheme that fits."
        )
