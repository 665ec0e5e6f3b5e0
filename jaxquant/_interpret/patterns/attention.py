"""Recognizes attention, from its second product back through the softmax to its first."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxquant._interpret.patterns.graph import MOVES, Graph, variables
from jaxquant._interpret.patterns.terms import (
    Factor,
    Term,
    before_index,
    before_move,
    before_product,
    fresh,
    has_known_shape,
)
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import FLOAT32, VALUE_DTYPES

_NO_SOFTMAX = "its softmax is not `exp(x - max(x))` over its sum, along the positions of the keys"


class Step(NamedTuple):
    """What happens to the scores. An `operand` is None where `number` says all."""

    kind: Literal["scale", "mul", "div", "add", "tanh", "keep", "hide"]
    operand: Term | None = None
    # The scale, the sign of what is added, or the score that a masked position gets.
    number: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    query: Term
    key: Term
    value: Term
    output: Term
    scores: Term
    steps: list[Step]
    # The last mask, if it also sets the weights to 0. That matters in a row that it hides wholly.
    zeroing: Step | None
    positions: Factor
    depth: Factor
    value_depth: Factor

    @property
    def atoms(self) -> list[Any]:
        """What it is computed from."""
        operands = (step.operand for step in (*self.steps, self.zeroing) if step)
        terms = self.query, self.key, self.value, *operands
        indices = (factor.index for factor in (*self.key.factors, *self.value.factors))
        return [*(t.atom for t in terms if t), *(i for i in indices if hasattr(i, "aval"))]


class _Stage(enum.IntEnum):
    SCORES = 1
    POWERS = 2
    WEIGHTS = 3


def find_attention(graph: Graph) -> Iterator[tuple[list[Any], Attention | str]]:
    """For each product with a softmax of a product: its equations, and the match or why none."""
    stages, finished = _stages(graph), set()
    for eqn in graph.eqns:
        if eqn.primitive.name != "dot_general" or "jvp(" in str(eqn.source_info.name_stack):
            continue
        sides = [stages.get(graph.maker(atom)) for atom in eqn.invars]
        if _Stage.WEIGHTS not in sides:
            continue
        matcher = _Matcher(graph, stages)
        try:
            attention = matcher.attention(eqn, sides.index(_Stage.WEIGHTS))
            eqns = graph.only_for(eqn, matcher.seen, attention.atoms)
            if (first := graph.maker(attention.scores.atom)) not in eqns or first in finished:
                raise DeclinedError("its scores or weights are used elsewhere too")
        except DeclinedError as reason:
            yield [eqn], str(reason)
        else:
            yield eqns, attention
        finished.add(eqn)


def _stages(graph: Graph) -> dict[Any, _Stage]:
    """How far each equation could be on the way from a product through a softmax."""
    stages: dict[Any, _Stage] = {}
    for eqn in graph.eqns:
        name = eqn.primitive.name
        given = {v: stages[m] for v in variables(eqn.invars) if (m := graph.maker(v)) in stages}
        if name == "dot_general":
            stages[eqn] = _Stage.SCORES
        elif not given:
            continue
        elif name == "exp":
            stages[eqn] = _Stage.POWERS
        elif name == "div" and list(given.values()) == [_Stage.POWERS] * 2:
            stages[eqn] = _Stage.WEIGHTS
        elif name in (*MOVES, "convert_element_type", "div", "mul", "reduce_sum", "select_n"):
            # Weights that are spread over more values mix experts, or gate channels.
            stage, size = max(given.values()), eqn.outvars[0].aval.size
            if stage != _Stage.WEIGHTS or all(v.aval.size == size for v in given):
                stages[eqn] = stage
        elif _Stage.SCORES in given.values():
            stages[eqn] = _Stage.SCORES
    return stages


class _Matcher:
    """Its methods raise `DeclinedError` at the first thing that is not as in attention."""

    def __init__(self, graph: Graph, stages: dict[Any, _Stage]) -> None:
        self.graph, self.stages = graph, stages
        self.seen: set[Any] = set()  # The equations that it has looked behind.

    def attention(self, last: Any, side: int) -> Attention:
        positions = _contracted(last)
        output = Term(last.outvars[0], fresh(last.outvars[0].aval.shape))
        operands = before_product(output, last, positions)
        weights, value = operands[side], operands[1 - side]
        own = [factor for factor in value.factors if factor not in weights.factors]
        if len(own) != 1:
            raise DeclinedError("its values have no single axis for their depth")
        own[0].can_split = False

        logits, zeroing = self.softmax(weights, positions)
        scores, steps = self.steps(logits, splits_masks=not zeroing)
        first = self.graph.maker(scores.atom)
        depth = _contracted(first)
        self.seen.add(first)
        query, key = sorted(
            before_product(scores, first, depth), key=lambda term: positions in term.factors
        )
        key, key_steps = self.cache(key, is_key=True)
        value, _ = self.cache(value, is_key=False)
        is_whole = {positions, depth} <= {*key.factors} and {positions, *own} <= {*value.factors}
        if positions in query.factors or not is_whole:
            raise DeclinedError("its keys and values alone must vary along their positions")
        terms = self.source(query), key, value, output, scores
        return Attention(*terms, key_steps + steps, zeroing, positions, depth, own[0])

    def softmax(self, weights: Term, positions: Factor) -> tuple[Term, Step | None]:
        """Its input, and the mask that zeroes its weights, as in `jax.nn.softmax(where=...)`."""
        zeroing, weights = self.masking(weights)
        parts = self.operands(weights, "div")
        if not parts or self.stages.get(self.graph.maker(parts[0].atom)) != _Stage.POWERS:
            raise DeclinedError("its weights are changed after the softmax, as by dropout")
        powers, total = parts
        exponent = self.operands(powers, "exp")
        shifted = exponent and self.operands(exponent[0], "sub")
        if not shifted:
            raise DeclinedError(_NO_SOFTMAX)
        logits, peak = shifted
        peak = (self.operands(peak, "stop_gradient") or [peak])[0]
        if (pair := self.operands(peak, "max")) and self.graph.constant(pair[0].atom) == -np.inf:
            peak = pair[1]

        mask, unmasked = self.masking(logits)
        other_mask, other = self.masking(self.reduced(peak, "reduce_max", positions))
        skipping, summed = self.masking(self.reduced(total, "reduce_sum", positions))
        if not (
            _is_same_mask(mask, other_mask)
            and unmasked.is_same(other)
            and summed.is_same(self.source(powers, casts=True))
            and (not skipping or _is_same_mask(mask, skipping, fills=(-np.inf, 0)))
        ):
            raise DeclinedError(_NO_SOFTMAX)
        if zeroing and not (mask and _is_same_mask(mask, zeroing, fills=(mask.number, 0))):
            raise DeclinedError("its weights are masked after the softmax, as by dropout")
        return logits, zeroing

    def steps(self, term: Term, splits_masks: bool) -> tuple[Term, list[Step]]:
        """The product that `term` comes from, and the steps from there."""
        steps: list[Step] = []
        while True:
            term = self.source(term, casts=True)
            eqn = self.graph.maker(term.atom)
            if eqn not in self.stages:
                raise DeclinedError("its softmax is not of a product")
            if eqn.primitive.name == "dot_general":
                return term, steps[::-1]
            step, term = self.step(term, eqn.primitive.name)
            is_split = splits_masks and step.kind == "keep"
            masks = self.conditions(step.operand) if is_split else [step.operand]
            steps += [step._replace(operand=mask) for mask in masks]

    def step(self, term: Term, name: str) -> tuple[Step, Term]:
        """The one that makes `term`, and its input."""
        if name == "select_n":
            mask, term = self.masking(term)
            if not mask:
                raise DeclinedError("its mask puts something other than a constant for a score")
            return mask, term
        if name not in ("add", "sub", "mul", "div", "tanh"):
            raise DeclinedError(f"its scores pass through `{name}`")
        operands = self.operands(term, name)
        if name == "tanh":
            return Step("tanh"), operands[0]
        if name in ("add", "mul"):
            operands.sort(key=self.likeness_to_scores, reverse=True)
        term, other = operands[0], self.source(operands[1])
        if name in ("add", "sub"):
            return Step("add", other, 1 if name == "add" else -1), term
        if number := self.graph.constant(other.atom):
            return Step("scale", number=number if name == "mul" else 1 / number), term
        return Step("mul" if name == "mul" else "div", other), term

    def likeness_to_scores(self, term: Term) -> tuple[bool, int]:
        """Of two operands, the other is a bias or a scale."""
        atom = self.source(term).atom
        return self.graph.maker(atom) in self.stages, atom.aval.size

    def masking(self, term: Term) -> tuple[Step | None, Term]:
        """A `where` that puts a constant on one side, and its other side. Or None, and `term`."""
        parts = self.operands(term, "select_n")
        if len(parts) == 3 and parts[0].atom.aval.dtype == bool:
            mask, if_false, if_true = (self.source(part, casts=True) for part in parts)
            if (fill := self.graph.constant(parts[1].atom)) is not None:
                return Step("keep", mask, fill), if_true
            if (fill := self.graph.constant(parts[2].atom)) is not None:
                return Step("hide", mask, fill), if_false
        return None, self.source(term, casts=True)

    def conditions(self, mask: Any) -> list[Term]:
        """`jax.nn` joins a mask with ones in the scores' shape, which need never be built."""
        parts = [self.source(part) for part in self.operands(mask, "and")]
        varying = [part for part in parts if self.graph.constant(part.atom) != 1]
        # A mask is often an `and` that all layers share.
        if len(varying) != 1 and all(len(part.factors) == len(mask.factors) for part in parts):
            return [mask]
        return [each for part in varying for each in self.conditions(part)]

    def reduced(self, term: Term, name: str, positions: Factor) -> Term:
        """The operand of the reduction along `positions` that makes `term`."""
        term = self.source(term, casts=True)
        eqn = self.graph.maker(term.atom)
        if not eqn or eqn.primitive.name != name or positions in term.factors:
            raise DeclinedError(_NO_SOFTMAX)
        (source,), axes = eqn.invars, list(term.axes)
        lengths = {axis: source.aval.shape[axis] for axis in sorted(eqn.params["axes"])}
        if [length for length in lengths.values() if length != 1] != [positions.length]:
            raise DeclinedError(_NO_SOFTMAX)
        for axis, length in lengths.items():
            axes.insert(axis, (positions,) if length != 1 else ())
        self.seen.add(eqn)
        return Term(source, tuple(axes))

    def cache(self, term: Term, is_key: bool) -> tuple[Term, list[Step]]:
        """Keys or values as they lie, before they are indexed, repeated, widened or scaled."""
        steps: list[Step] = []
        while eqn := self.graph.maker((term := self.source(term)).atom):
            name = eqn.primitive.name
            if name == "convert_element_type" and _is_widening(eqn):
                term = term.operand(eqn.invars[0])
            elif is_key and name in ("mul", "div") and _is_on_floats(eqn):
                step, unscaled = self.step(term, name)
                if step.kind != "scale":
                    break
                steps, term = [*steps, step], unscaled
            elif stack := before_index(term, eqn):
                term = stack
            else:
                break
            self.seen.add(eqn)
        return term, steps

    def operands(self, term: Term, name: str) -> list[Term]:
        """Those of the elementwise primitive `name`, if that makes `term`."""
        term = self.source(term, casts=True)
        eqn = self.graph.maker(term.atom)
        if not eqn or eqn.primitive.name != name:
            return []
        self.seen.add(eqn)
        return list(map(term.operand, eqn.invars))

    def source(self, term: Term, casts: bool = False) -> Term:
        """`term` before its moves, and perhaps before its casts from one float type to another."""
        while eqn := self.graph.maker(term.atom):
            if casts and eqn.primitive.name == "convert_element_type" and _is_on_floats(eqn):
                term = term.operand(eqn.invars[0])
            elif moved := before_move(term, eqn):
                term = moved
            else:
                break
            self.seen.add(eqn)
        return term


def _contracted(eqn: Any) -> Factor:
    if not _is_on_floats(eqn):
        raise DeclinedError("its products are not of float32, bfloat16 or float16")
    if not all(map(has_known_shape, eqn.invars)):
        raise DeclinedError("its shapes are symbolic or empty")
    shape = eqn.invars[0].aval.shape
    lengths = [shape[axis] for axis in eqn.params["dimension_numbers"][0][0] if shape[axis] != 1]
    if len(lengths) != 1:
        raise DeclinedError("its keys have no single axis for their positions, or for their depth")
    return Factor(lengths[0], can_split=False)


def _is_same_mask(a: Any, b: Any, fills: tuple[float, float] | None = None) -> bool:
    """Whether two steps hide the same positions, with equal constants or else with `fills`."""
    if not (a and b):
        return a is b
    has_fills = (a.number, b.number) == (fills or (a.number, a.number))
    return has_fills and a.kind == b.kind and a.operand.is_same(b.operand)


def _is_on_floats(eqn: Any) -> bool:
    return all(atom.aval.dtype in VALUE_DTYPES for atom in (*eqn.invars, *eqn.outvars))


def _is_widening(cast: Any) -> bool:
    old, new = cast.invars[0].aval.dtype, cast.outvars[0].aval.dtype
    is_fp8 = old.name in ("float8_e4m3fn", "float8_e5m2")
    return is_fp8 or (old in VALUE_DTYPES and new in (old, FLOAT32))
