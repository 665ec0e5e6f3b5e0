"""What their use tells of a model's arrays: which are weights, and why others are not."""

import math
from collections.abc import Mapping

from jaxquant._interpret.flow import Flow
from jaxquant._ptq.models import Model
from jaxquant._ptq.roles import Roles, find_roles, is_state

_MINOR_SHARE, _MINOR_SIZE = 1 / 16, 2**22


def find_weights(model: Model) -> dict[int, Roles]:
    if not (roles := find_roles(model.matrix_uses)):
        raise ValueError(
            "`fn(params, *example_args)` uses no float array of `params` as a weight. The weights "
            "must come first. Each must reach a product, a convolution or a gather with no "
            "arithmetic done on it, and be neither a QArray already nor a shape alone."
        )
    _check_is_no_batch(model)
    return roles


def doubtful_tables(model: Model, roles: Mapping[int, Roles]) -> dict[int, str]:
    """Of the arrays that are only looked up, those that need a rule of their own, and why.

    The rows of an embedding become the input of a product, or the result. Those of angles, masks
    and biases meet what a product gave.
    """
    flows, keys = model.flows, model.array_keys
    ends = [*(operand for operand, _ in flows.operands), *flows.results]
    embeddings = {keys[i] for flow in ends for i in flow.sources if i < len(keys)}
    minor = min(sum(model.array(key).size for key in roles) * _MINOR_SHARE, _MINOR_SIZE)
    tables = [key for key in roles if not roles[key].is_multiplied]
    return {
        key: "floats, as a table too small to save much"
        if key in embeddings
        else "floats, as a table that is not used like an embedding"
        for key in tables
        if key not in embeddings or model.array(key).size < minor
    }


def missed_weights(model: Model, roles: Mapping[int, Roles]) -> dict[int, str]:
    """The matrices that the example does not use, or changes before their product, and why."""
    keys, uses = model.array_keys, model.matrix_uses

    def is_weight_in(operand: Flow, other: Flow, key: int) -> bool:
        array = model.array(key)
        if operand.has_data:
            # It must still look like the matrix, and not be the input of another.
            return other.has_data and operand.shape[-2:] == array.shape[-2:]
        # What is added to more values than it has is a bias, as that of learned queries is.
        is_added = all(use.primitive == "add" for use in uses.get(key, ()))
        return not (is_added and math.prod(operand.shape) > array.size)

    changed = {
        keys[i]
        for operand, other in model.flows.operands
        for i in operand.sources
        if i < len(keys) and is_weight_in(operand, other, keys[i])
    }
    missed = {}
    for key in model.matrices().keys() - roles.keys():
        if key not in uses:
            missed[key] = "floats, as `fn` computes nothing with it on `example_args`"
        elif key in changed and not is_state(uses[key]):
            missed[key] = f"floats, as {uses[key][0].reason or 'it is the input of another weight'}"
    return missed


def default_loss(model: Model) -> str:
    """The softmax of anything but logits hides errors, so `"kl"` takes a language model.

    That has one output, with a score for each row of the largest table that it looks up.
    """
    roles = find_roles(model.matrix_uses)
    tables = [r.as_matrices(model.array(key).shape)[-2:] for key, r in roles.items() if r.is_table]
    rows, width = max(tables, key=math.prod, default=(0, 0))
    widths = [flow.shape[-1:] for flow in model.flows.results]
    return "kl" if rows != width and widths == [(rows,)] else "mse"


def _check_is_no_batch(model: Model) -> None:
    """One product is the same either way round. In later ones, weights meet activations."""
    count, operands = len(model.array_keys), model.flows.operands
    later = {i for operand, other in operands if other.is_activation for i in operand.sources}
    if any(i < count for i in later):
        return
    first = {
        i
        for operand, other in operands
        if any(j < count for j in other.sources)
        for i in operand.sources - later
    }
    places = dict(enumerate(model.example_places, count))
    if both := {places[i] for i in later} & {places[i] for i in first if i in places}:
        raise ValueError(
            f"`params` is used like a batch, and `example_args[{min(both)}]` like the weights of "
            f"several layers. The weights must come first, as in `fn(params, *example_args)`. If "
            f"that argument is data, pass each of its arrays as an argument of its own."
        )
