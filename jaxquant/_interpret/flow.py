"""Which arguments of a traced program reach its products, through any arithmetic.

The interpreter tracks the arrays that it is told are weights. This needs no such knowledge, so it
can tell which they are, and which of them the interpreter has lost. Nothing is traced or computed.
"""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxquant._interpret.product import PRODUCTS
from jaxquant._interpret.rules.control_flow import parts_of_scan
from jaxquant._interpret.tracked import long_axes
from jaxquant._types.groups import Shape

# These put values side by side, as a multimodal model does with its tokens and its images.
_JOINS = "concatenate", "select_n", "scatter", "dynamic_update_slice"
# What goes into these is an angle or an exponent, and no factor of what follows.
_ENDS = "sin", "cos", "exp", "exp2"


class Stage(enum.IntEnum):
    GIVEN = 0  # Inputs and constants, with any moves and arithmetic.
    LOOKED_UP = 1
    COMPUTED = 2  # It comes from a product, so it is an activation.


class Flow(NamedTuple):
    """What an array is made of."""

    stage: Stage = Stage.GIVEN
    # Inputs, by position. One that only shifts or scales an activation is not among them.
    sources: frozenset[int] = frozenset()
    leading: int | None = None  # Where its input's first axis is now, if that is known.


class Operand(NamedTuple):
    """One side of a product."""

    own: Flow
    other: Flow
    shape: Shape
    primitive: str
    is_matrix: bool  # It has the axes of a weight.
    is_only_choice: bool  # The other is a vector, or the image of a convolution.
    is_like_kernel: bool  # It lies as `w` does in `x @ w`.


class Flows:
    """`arguments` has the argument that holds each input of `closed`, or None to ignore it."""

    def __init__(self, closed: Any, arguments: Sequence[Hashable | None]) -> None:
        self._arguments = arguments
        self._sizes = [aval.size for aval in closed.in_avals]
        self.operands: dict[Operand, None] = {}
        self.tables: set[int] = set()  # The inputs whose rows are looked up.
        inputs = [[] if argument is None else [i] for i, argument in enumerate(arguments)]
        self.results = self._follow(closed, [Flow(sources=frozenset(i), leading=0) for i in inputs])

    def argument_of(self, flow: Flow) -> Hashable | None:
        """That of its largest source, which the others only mask, shift or scale."""
        largest = max(sorted(flow.sources), key=self._sizes.__getitem__, default=None)
        return None if largest is None or flow.stage == Stage.COMPUTED else self._arguments[largest]

    def share_argument(self, a: Flow, b: Flow) -> bool:
        return self.argument_of(a) is not None and self.argument_of(a) == self.argument_of(b)

    def _follow(self, jaxpr: Any, operands: Sequence[Flow]) -> list[Flow]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        flows = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Flow:
            is_scalar = isinstance(atom, core.Literal) or math.prod(_shape(atom)) == 1
            return Flow() if is_scalar else flows.get(atom, Flow())

        for eqn in jaxpr.eqns:
            results = self._results(eqn, list(map(read, eqn.invars)))
            for variable, flow in zip(eqn.outvars, results, strict=True):
                # A weight may be stored as its logarithm, or pass through integer codes.
                is_weight = flow.stage == Stage.GIVEN and len(long_axes(_shape(variable))) > 1
                ends = not is_weight and (eqn.primitive.name in _ENDS or not _is_float(variable))
                flows[variable] = Flow(flow.stage) if ends else flow
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn: Any, operands: list[Flow]) -> list[Flow]:
        name, parameters = eqn.primitive.name, eqn.params
        if name in PRODUCTS:
            return [self._product(eqn, *operands[:2])]
        if name == "gather" and self.argument_of(table := operands[0]) is not None:
            if len(long_axes(parameters["slice_sizes"])) > 1:
                return [Flow(max(table.stage, operands[1].stage), table.sources)]
            self.tables |= table.sources
            return [Flow(Stage.LOOKED_UP, table.sources)]
        if name in ("transpose", "reshape", "convert_element_type"):
            return [operands[0]._replace(leading=_moved(eqn, operands[0].leading))]
        if name == "scan":
            consts, carry, stacks = parts_of_scan(operands, **parameters)
            layers = [stack._replace(leading=None) for stack in stacks]
            return self._loop(parameters["jaxpr"], consts, carry, layers)
        if name == "while":
            start = parameters["cond_nconsts"]
            end = start + parameters["body_nconsts"]
            return self._loop(parameters["body_jaxpr"], operands[start:end], operands[end:], [])
        if name == "cond":
            results = [self._follow(branch, operands[1:]) for branch in parameters["branches"]]
            return list(map(_joined, *results))
        inner = list(core.jaxprs_in_params(parameters))
        signature = len(operands), len(eqn.outvars)
        if [(len(jaxpr.invars), len(jaxpr.outvars)) for jaxpr in inner] == [signature]:
            return self._follow(inner[0], operands)
        flow = _joined(*operands)
        if flow.stage == Stage.COMPUTED and name not in _JOINS:
            flow = _joined(*(operand for operand in operands if operand.stage == Stage.COMPUTED))
        return [flow] * len(eqn.outvars)

    def _loop(self, body: Any, consts: Any, carry: Any, scanned: Any) -> list[Flow]:
        while True:
            results = self._follow(body, [*consts, *carry, *scanned])
            carry, before = list(map(_joined, carry, results)), carry
            if carry == before:
                return results

    def _product(self, eqn: Any, left: Flow, right: Flow) -> Flow:
        name, are_matrices, kernel = eqn.primitive.name, (False, True), 1
        if name == "dot_general":
            are_matrices = _is_matrix(eqn, 0), _is_matrix(eqn, 1)
            # `einsum` and `vmap` may put it on the left. But a batch keeps its first axis.
            contracting = eqn.params["dimension_numbers"][0]
            kernel = int(left.leading not in contracting[0] or right.leading in contracting[1])
        for side, pair in enumerate([(left, right), (right, left)]):
            signs = are_matrices[side], not are_matrices[1 - side], side == kernel
            self.operands[Operand(*pair, _shape(eqn.invars[side]), name, *signs)] = None
        # As in `w + up @ down`.
        is_factored = left.stage == right.stage == Stage.GIVEN and self.share_argument(left, right)
        return Flow() if is_factored else Flow(Stage.COMPUTED)


def _joined(*flows: Flow) -> Flow:
    stage = max((flow.stage for flow in flows), default=Stage.GIVEN)
    return Flow(stage, frozenset().union(*(flow.sources for flow in flows)))


def _moved(eqn: Any, axis: int | None) -> int | None:
    if axis is not None and eqn.primitive.name == "transpose":
        return eqn.params["permutation"].index(axis)
    if axis and eqn.primitive.name == "reshape":
        return eqn.outvars[0].aval.ndim - 1 if axis == eqn.invars[0].aval.ndim - 1 else None
    return axis


def _is_matrix(eqn: Any, side: int) -> bool:
    contracting, batch = (set(axes[side]) for axes in eqn.params["dimension_numbers"])
    long = set(long_axes(_shape(eqn.invars[side]))) - batch
    return bool(long & contracting and long - contracting)


def _shape(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def _is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.floating)
