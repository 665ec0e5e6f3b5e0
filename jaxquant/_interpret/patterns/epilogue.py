"""Folds a batch norm, a residual, a ReLU and the next layer's quantization into a convolution."""

import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.patterns.graph import Graph, variables
from jaxquant._interpret.rules.products import as_convolution
from jaxquant._interpret.tracked import Tracked, Value, has_axes, values_of
from jaxquant._ops.products.activations import Activations
from jaxquant._ops.products.convolve import Convolution
from jaxquant._ops.products.epilogue import Epilogue

# It is never bound. For a `following` layer it has a second result: the first, perhaps as codes.
EPILOGUE = core.Primitive("epilogue")
EPILOGUE.multiple_results = True
# The order in which they must come.
_SHIFT, _GAIN, _BIAS, _RESIDUAL, _RELU = range(5)
# `maximum` has another derivative at 0.
_RELU_SOURCE = f"relu at {inspect.getfile(inspect.unwrap(jax.nn.relu))}:"
_KNOWN = {*Convolution._fields, "preferred_element_type"}
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}


class _Step(NamedTuple):
    role: int
    eqn: Any
    other: Any = None  # The operand that is not the last step's result.


@dataclass(eq=False)
class _Match:
    convolution: Any
    steps: list[_Step]
    following: "_Match | None" = None  # It convolves the result, which may be quantized for it.
    rounded: Any = None  # The second result of the match that this one follows.

    @property
    def eqns(self) -> list[Any]:
        return [self.convolution, *(step.eqn for step in self.steps)]


def find_epilogues(graph: Graph, taken: set[Any]) -> dict[Any, list[Any]]:
    """New equations, and the groups that they stand for. None has an equation that is `taken`."""
    matches: dict[Any, _Match] = {}  # By their results.
    for convolution in filter(_is_plain_convolution, graph.eqns):
        match, (x, w), (y,) = _Match(convolution, []), convolution.invars, convolution.outvars
        role = _SHIFT
        while (eqn := graph.only_reader(y)) and eqn not in taken and eqn.ctx == convolution.ctx:
            if not (step := _step(eqn, y, role)):
                break
            match.steps.append(step)
            role, (y,) = step.role, eqn.outvars
        # Otherwise XLA has a loop anyway, into which it fuses these steps.
        if not match.steps or (role != _RELU and eqn not in taken):
            continue
        matches[y], taken = match, taken.union(match.eqns)
        before = matches.get(x) if variables([x]) else None
        # The filters hold the range, so they must be there in time.
        if before and not before.following and not graph.maker(w):
            before.following, match.rounded = match, core.Var(x.aval)
    return {_standing_for(match, y): match.eqns for y, match in matches.items()}


def _standing_for(match: _Match, y: Any) -> Any:
    read = [*match.convolution.invars, *(step.other for step in match.steps), match.rounded]
    results = [y]
    if match.following:
        read.append(match.following.convolution.invars[1])
        results.append(match.following.rounded)
    inputs = variables(atom for atom in read if atom is not None)
    return match.convolution.replace(
        primitive=EPILOGUE, invars=inputs, outvars=results, params={"match": match}
    )


def _is_plain_convolution(eqn: Any) -> bool:
    """Of float32, with channels last, on one device, and part of no derivative."""
    if eqn.primitive.name != "conv_general_dilated" or "jvp(" in str(eqn.source_info.name_stack):
        return False
    rank, (of_input, _, of_result) = eqn.outvars[0].aval.ndim, eqn.params["dimension_numbers"]
    return (
        of_input == of_result == (0, rank - 1, *range(1, rank - 1))
        and all(name in _KNOWN or value is None for name, value in eqn.params.items())
        and all(map(_is_plain, (*eqn.invars, *eqn.outvars)))
    )


def _is_plain(atom: Any) -> bool:
    return atom.aval.dtype == np.float32 and atom.aval.sharding.mesh.empty


def _step(eqn: Any, y: Any, last: int) -> _Step | None:
    """What `eqn` does to `y`, if that can come after a step in the role `last`."""
    name, shape = eqn.primitive.name, y.aval.shape
    if name == "custom_jvp_call" and last < _RELU:
        (jaxpr,) = core.jaxprs_in_params(eqn.params)
        return (
            _Step(_RELU, eqn) if jaxpr.debug_info.func_src_info.startswith(_RELU_SOURCE) else None
        )
    if name not in _ARITHMETIC or last >= _RESIDUAL or eqn.outvars[0].aval != y.aval:
        return None
    other = eqn.invars[eqn.invars[0] is y]
    if other is y or not _is_plain(other) or (name in ("sub", "div") and eqn.invars[0] is not y):
        return None
    if any(length != 1 for length in other.aval.shape[:-1]):
        return _Step(_RESIDUAL, eqn, other) if name == "add" and other.aval.shape == shape else None
    if name in ("add", "sub"):
        return _Step(_SHIFT if last == _SHIFT else _BIAS, eqn, other)
    return _Step(_GAIN, eqn, other) if last <= _GAIN else None


@rule(EPILOGUE.name, needs_axes=False)
def _epilogue(site: Site, *values: Value, match: _Match) -> list[Value]:
    given: dict[Any, Any] = dict(zip(site.eqn.invars, values, strict=True))
    handler, own = site.handler, site._replace(eqn=match.convolution)
    assert isinstance(handler, Fused)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else given.get(atom)

    x, w = map(read, match.convolution.invars)
    others = [read(step.other) for step in match.steps]
    if not _are_plain_filters(w) or any(map(has_axes, (x, *others))):
        for eqn in match.eqns:
            (given[eqn.outvars[0]],) = site._replace(eqn=eqn).apply(*map(read, eqn.invars))
        return [given[site.eqn.outvars[0]]] * len(site.eqn.outvars)

    following = Activations()
    after = match.following and site._replace(eqn=match.following.convolution)
    if after and _are_plain_filters(filters := read(after.eqn.invars[1])):
        following = handler.activations_for(after, as_convolution(after, site.result, filters))
    rounded = read(match.rounded)
    y, codes = handler.with_epilogue(
        own,
        as_convolution(own, values_of(x), w),
        rounded.array if isinstance(rounded, Tracked) and rounded.is_packed else None,
        _folded(match.steps, list(map(values_of, others)), site.result.shape[-1]),
        following,
    )
    return [y, y if codes is None else Tracked(codes)][: len(site.eqn.outvars)]


def _are_plain_filters(w: Any) -> bool:
    return has_axes(w) and w.is_packed and not w.adapter and not w.array._input.rotated


def _folded(steps: Sequence[_Step], operands: Sequence[Any], channels: int) -> Epilogue:
    terms: list[Any] = [np.float32(number) for number in (-0.0, 1, -0.0)]  # They change nothing.
    residual = None
    for (role, eqn, _), operand in zip(steps, operands, strict=True):
        if role == _RESIDUAL:
            residual = operand
        elif role != _RELU:
            terms[role] = _ARITHMETIC[eqn.primitive.name](terms[role], jnp.ravel(operand))
    stacked = jnp.stack([jnp.broadcast_to(term, channels) for term in terms])
    return Epilogue(stacked, residual, steps[-1].role == _RELU)
