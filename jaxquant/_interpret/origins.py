"""Which of a program's input matrices reach each product, and what they meet there.

The interpreter follows arrays that it is told are weights. This needs no such knowledge, so it can
tell which they are, and which of them the interpreter has lost. Nothing is traced or computed.
"""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxquant._interpret.float_weight import PRODUCTS
from jaxquant._interpret.rules.control_flow import parts_of_scan
from jaxquant._interpret.weight import long_axes


class Stage(enum.IntEnum):
    GIVEN = 0  # Inputs and constants, with any moves and arithmetic.
    LOOKED_UP = 1
    COMPUTED = 2  # It comes from a product, so it is an activation.


class Origin(NamedTuple):
    stage: Stage = Stage.GIVEN
    inputs: frozenset[int] = frozenset()  # None are kept for what is computed.
    leading: int | None = None  # Where its input's first axis is now, if that is known.


class Meeting(NamedTuple):
    """An operand that could be the weight of its product."""

    operand: Origin
    other: Origin
    primitive: str
    is_like_kernel: bool  # It lies as `w` does in `x @ w`.
    is_only_choice: bool  # The other is a vector, or the image of a convolution.


class Origins:
    """`arguments` has the argument of each input of `jaxpr` that is a matrix, and else None."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Hashable | None]) -> None:
        self._arguments = arguments
        self._sizes = [variable.aval.size for variable in jaxpr.jaxpr.invars]
        self.meetings: dict[Meeting, None] = {}
        self.tables: set[int] = set()  # The inputs whose rows are looked up.
        inputs = [[] if argument is None else [i] for i, argument in enumerate(arguments)]
        self._follow(jaxpr, [Origin(inputs=frozenset(own), leading=0) for own in inputs])

    def argument_of(self, origin: Origin) -> Hashable | None:
        """That of its largest input, which the others only mask, shift or scale."""
        largest = max(sorted(origin.inputs), key=self._sizes.__getitem__, default=None)
        return None if largest is None else self._arguments[largest]

    def share_argument(self, a: Origin, b: Origin) -> bool:
        return bool(a.inputs) and self.argument_of(a) == self.argument_of(b)

    def _follow(self, jaxpr: Any, operands: Sequence[Origin]) -> list[Origin]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        origins = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Origin:
            is_scalar = isinstance(atom, core.Literal) or getattr(atom.aval, "size", 1) == 1
            return Origin() if is_scalar else origins.get(atom, Origin())

        for eqn in jaxpr.eqns:
            results = self._results(eqn, list(map(read, eqn.invars)))
            origins.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn: Any, operands: list[Origin]) -> list[Origin]:
        name, parameters = eqn.primitive.name, eqn.params
        if name in PRODUCTS:
            return [self._product(eqn, *operands[:2])]
        if (
            name == "gather"
            and operands[0].inputs
            and len(long_axes(parameters["slice_sizes"])) < 2
        ):
            self.tables |= operands[0].inputs
            return [Origin(Stage.LOOKED_UP, operands[0].inputs)]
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
            return list(map(_merged, *results))
        inner = list(core.jaxprs_in_params(parameters))
        signature = len(operands), len(eqn.outvars)
        if [(len(jaxpr.invars), len(jaxpr.outvars)) for jaxpr in inner] == [signature]:
            return self._follow(inner[0], operands)
        return [_merged(*operands)] * len(eqn.outvars)

    def _loop(self, body: Any, consts: Any, carry: Any, scanned: Any) -> list[Origin]:
        while True:
            results = self._follow(body, [*consts, *carry, *scanned])
            carry, before = list(map(_merged, carry, results)), carry
            if carry == before:
                return [*carry, *results[len(carry) :]]

    def _product(self, eqn: Any, left: Origin, right: Origin) -> Origin:
        name, could_be_weight, kernel = eqn.primitive.name, (False, True), 1
        if name == "dot_general":
            could_be_weight = _is_matrix(eqn, 0), _is_matrix(eqn, 1)
            # `einsum` and `vmap` may put it on the left. But a batch keeps its first axis.
            summed = eqn.params["dimension_numbers"][0]
            kernel = int(left.leading not in summed[0] or right.leading in summed[1])
        for side, (own, other) in enumerate([(left, right), (right, left)]):
            if could_be_weight[side] and own.stage != Stage.COMPUTED:
                meeting = Meeting(own, other, name, side == kernel, not all(could_be_weight))
                self.meetings[meeting] = None
        # As in `w + up @ down`.
        is_factored = left.stage == right.stage == Stage.GIVEN and self.share_argument(left, right)
        return Origin() if is_factored else Origin(Stage.COMPUTED)


def _merged(*origins: Origin) -> Origin:
    stage = max((origin.stage for origin in origins), default=Stage.GIVEN)
    kept = [] if stage == Stage.COMPUTED else [origin.inputs for origin in origins]
    return Origin(stage, frozenset().union(*kept))


def _moved(eqn: Any, axis: int | None) -> int | None:
    if axis is not None and eqn.primitive.name == "transpose":
        return eqn.params["permutation"].index(axis)
    if axis and eqn.primitive.name == "reshape":
        return eqn.outvars[0].aval.ndim - 1 if axis == eqn.invars[0].aval.ndim - 1 else None
    return axis


def _is_matrix(eqn: Any, side: int) -> bool:
    summed, batch = (set(axes[side]) for axes in eqn.params["dimension_numbers"])
    long = set(long_axes(eqn.invars[side].aval.shape)) - batch
    return bool(long & summed and long - summed)
