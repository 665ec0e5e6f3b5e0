"""Finds a model's weights and their axes by their use, and why its other matrices are none."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxquant._interpret.call import argument_of
from jaxquant._interpret.flow import Flow, Flows, Operand, Stage
from jaxquant._interpret.interpreter import Use
from jaxquant._ptq.matrices import Roles
from jaxquant._ptq.model import Model

_MINOR_SHARE, _MINOR_SIZE = 1 / 16, 2**22


class Weights(NamedTuple):
    """All by the model's keys."""

    roles: dict[int, Roles]
    # Of the weights that are only looked up, those that need a rule of their own, and why.
    doubtful: dict[int, str]
    # The matrices that the example does not use, or changes before their product, and why.
    missed: dict[int, str]
    # The softmax of anything but logits hides errors, so `"kl"` takes a language model.
    default_loss: str
    # The place in `example_args` of what is used like the weights, if `params` is like a batch.
    rival: int | None


def find_weights(model: Model) -> Weights:
    """A weight reaches a product, a convolution or a gather as a matrix or a stack of them."""
    uses = model.matrix_uses
    roles = {key: found for key, own in uses.items() if (found := _roles(own))}
    program = _Program(model)
    tables = [r.as_matrices(model.array(key).shape)[-2:] for key, r in roles.items() if r.is_table]
    rows, width = max(tables, key=math.prod, default=(0, 0))
    # A language model has one output, with a score for each row of its largest table.
    loss = "kl" if rows != width and program.result_widths == [(rows,)] else "mse"
    doubtful, missed = _doubtful(model, program, roles), _missed(model, program, roles)
    return Weights(roles, doubtful, missed, loss, program.rival())


def why_floats(model: Model) -> dict[int, str]:
    """Why each float matrix of a model is not quantized."""
    weights = find_weights(model)

    def why(key: int) -> str:
        if key in weights.roles:
            return weights.doubtful.get(key, "it is a weight, but was not quantized")
        if _is_state(model.matrix_uses.get(key, [])):
            return "it is written into, as a cache is"
        return weights.missed.get(key, "no product or lookup takes it as a matrix")

    return {key: why(key) for key in model.matrices}


def _roles(uses: list[Use]) -> Roles | None:
    if _is_state(uses):
        return None
    for use in sorted(uses, key=lambda use: use.kind != "product"):
        shape = use.leaf.shape
        inputs = tuple(axis for axis in use.inputs if shape[axis] > 1)
        if use.primitive != "conv_general_dilated":
            inputs = tuple(sorted(inputs))  # `einsum` lists them by their letters.
        outputs = tuple(axis for axis in use.outputs if shape[axis] > 1 and axis not in inputs)
        if use.kind != "dequantized" and inputs and outputs:
            stack = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
            is_table = any(other.kind == "lookup" and other.inputs for other in uses)
            return Roles(stack, outputs, inputs, use.kind == "product", is_table)
    return None


def _is_state(uses: list[Use]) -> bool:
    """Whether the model writes to it, as to a cache."""
    return any(use.primitive in ("dynamic_update_slice", "scatter") for use in uses)


class _Program:
    """How the parameters flow through the model, arithmetic included."""

    def __init__(self, model: Model) -> None:
        call, traced = model.call, model.call.trace()
        self._arguments = [argument_of(call.keys[i]) for i in call.positions]
        keys = [model.keys_in_call.get(i) for i in call.positions]
        self._keys = {source: key for source, key in enumerate(keys) if key is not None}
        flows, count = Flows(traced.jaxpr, self._arguments), traced.result_count
        self.operands, self.results = list(flows.operands), flows.results[:count]
        self.result_widths = [aval.shape[-1:] for aval in traced.jaxpr.out_avals[:count]]

    def keys_in(self, flows: Iterable[Flow]) -> set[int]:
        return {self._keys[i] for flow in flows for i in flow.sources if i in self._keys}

    def has_data(self, flow: Flow) -> bool:
        return flow.stage > Stage.GIVEN or not flow.sources <= self._keys.keys()

    def rival(self) -> int | None:
        """One product is the same either way round. In later ones, weights multiply activations."""
        later = [own for own, other, *_ in self.operands if other.stage == Stage.COMPUTED]
        if self.keys_in(later):
            return None
        deep = {i for flow in later for i in flow.sources}
        first = {i for x in self.operands if self.keys_in([x.other]) for i in x.own.sources - deep}
        both = {self._arguments[i] for i in deep} & {self._arguments[i] for i in first}
        return min((int(str(argument[1])) - 1 for argument in both if argument[1:]), default=None)


def _doubtful(model: Model, program: _Program, roles: Mapping[int, Roles]) -> dict[int, str]:
    """The rows of an embedding become the input of a product, or the result.

    Those of angles, masks and biases are combined with what a product gave.
    """
    embeddings = program.keys_in([*(operand.own for operand in program.operands), *program.results])
    minor = min(sum(model.array(key).size for key in roles) * _MINOR_SHARE, _MINOR_SIZE)
    doubtful = {}
    for key in (key for key in roles if not roles[key].is_multiplied):
        if key not in embeddings:
            doubtful[key] = "a table that is not used like an embedding"
        elif model.array(key).size < minor:
            doubtful[key] = "a table too small to save much"
    return doubtful


def _missed(model: Model, program: _Program, roles: Mapping[int, Roles]) -> dict[int, str]:
    uses = model.matrix_uses

    def is_weight_in(operand: Operand, key: int) -> bool:
        array = model.array(key)
        if program.has_data(operand.own):
            # It must still look like the matrix, and not be the input of another.
            return program.has_data(operand.other) and operand.shape[-2:] == array.shape[-2:]
        # What is added to more values than it has is a bias, as that of learned queries is.
        is_added = all(use.primitive == "add" for use in uses.get(key, ()))
        return not (is_added and math.prod(operand.shape) > array.size)

    changed = {
        key for x in program.operands for key in program.keys_in([x.own]) if is_weight_in(x, key)
    }
    missed = {}
    for key in model.matrices.keys() - roles.keys():
        if key not in uses:
            missed[key] = "`fn` computes nothing with it on these arguments"
        elif key in changed and not _is_state(uses[key]):
            missed[key] = uses[key][0].reason or "it is the input of another weight"
    return missed
