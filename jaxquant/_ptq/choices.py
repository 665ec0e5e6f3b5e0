"""From `weights=` to the schemes that each weight of a model may take."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxquant._convert.quantize import quantize
from jaxquant._interpret.interpreter import Use
from jaxquant._ptq.matrices import FALLBACK, outline, scheme_for, suits
from jaxquant._ptq.models import Model
from jaxquant._ptq.roles import Roles, find_roles, is_minor_table
from jaxquant._ptq.rules import Rule, check_rules
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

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
    arrays = model.matrices()
    uses = model.uses({key: _int8.eval_shape(x) for key, x in arrays.items()})
    roles = find_roles(uses)
    if not roles:
        raise ValueError(
            "`fn(params, *example_args)` uses no float array of `params` as a weight. A weight "
            "must reach a product, a convolution or a gather with no arithmetic done on it, and be "
            "neither a QArray already nor a shape alone."
        )
    total = sum(arrays[key].size for key in roles)
    minor = {key for key in roles if is_minor_table(arrays[key], roles[key], total)}

    def schemes_of(key: int, pattern: str) -> list[Scheme]:
        if isinstance(given[pattern], list | tuple):
            return [weight_scheme(scheme) for scheme in given[pattern]]
        return [scheme_for(roles[key], given[pattern], is_default=pattern == "*")]

    asked = {
        key: schemes_of(key, rule.pattern)
        for key, rule in model.rules_of(roles, rules).items()
        if rule.scheme and not (rule.spares_vectors and key in minor)
    }
    rounds = [
        _with_fallbacks(model, roles, {k: own[i] for k, own in asked.items() if own[i:]}, uses)
        for i in range(max(map(len, asked.values()), default=0))
    ]
    return roles, {key: [*dict.fromkeys(r[key] for r in rounds if key in r)] for key in asked}


@jax.jit
def _int8(x: jax.Array) -> QArray:
    """With one scale, it survives every reshape and slice."""
    return quantize(x, "int8")


def _with_fallbacks(
    model: Model, roles: dict[int, Roles], asked: dict[int, Scheme], uses: dict[int, list[Use]]
) -> dict[int, Scheme]:
    """A scheme does not suit a weight either if the model's moves would cut its groups."""

    def dequantizing(own: list[Use]) -> set[str]:
        return {use.primitive for use in own if use.kind == "dequantized"}

    arrays = model.matrices()
    schemes = {k: s if suits(s, arrays[k], roles[k]) else FALLBACK for k, s in asked.items()}
    while set(schemes.values()) - {FALLBACK}:
        planned = model.uses({k: outline(arrays[k], roles[k], s) for k, s in schemes.items()})
        cut = [key for key, own in planned.items() if dequantizing(own) - dequantizing(uses[key])]
        if all(schemes[key] == FALLBACK for key in cut):
            break
        schemes |= dict.fromkeys(cut, FALLBACK)
    return schemes
