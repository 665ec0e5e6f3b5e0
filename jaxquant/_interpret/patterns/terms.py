"""Follows an array's axes back through the moves that made it, as if they had an einsum's letters.

A reshape may split what a letter stands for, so the letters are `Factor`s, which can have parts:

    jnp.repeat(keys, 4, axis=1)     (s, heads, d)       `heads` then has the parts k and g
    the operand of its reshape      (s, k, g, d)
    the operand of its broadcast    (s, k, d)           the keys, which do not vary along g
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._interpret.patterns.graph import IDENTITIES
from jaxquant._types.groups import Shape


@dataclasses.dataclass(eq=False)
class Factor:
    length: int
    can_split: bool = True
    parts: tuple[Factor, ...] = ()
    # An integer or a variable, if only one entry is taken along it.
    index: Any = None


Axis = tuple[Factor, ...]  # The outermost first. An axis of length 1 has none.


class Term(NamedTuple):
    """A variable or a literal, with the factors of each of its axes."""

    atom: Any
    axes: tuple[Axis, ...]

    @property
    def factors(self) -> list[Factor]:
        return leaves(factor for axis in self.axes for factor in axis)

    def is_same(self, other: Term) -> bool:
        return self.atom is other.atom and self.factors == other.factors

    def operand(self, atom: Any) -> Term:
        """One of the elementwise equation that makes this term."""
        pairs = zip(self.axes, atom.aval.shape, strict=False)
        return Term(atom, tuple(axis if length != 1 else () for axis, length in pairs))


def leaves(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for factor in factors for leaf in leaves(factor.parts) or [factor]]


def fresh(shape: Shape) -> tuple[Axis, ...]:
    return tuple((Factor(length),) if length != 1 else () for length in shape)


def has_known_shape(atom: Any) -> bool:
    return not any(jax.export.is_symbolic_dim(n) or n == 0 for n in atom.aval.shape)


def before_move(term: Term, eqn: Any) -> Term | None:
    """The operand of `eqn`, if that only moves or repeats values and its axes can be followed."""
    if not eqn.invars or not has_known_shape(source := eqn.invars[0]):
        return None
    name, parameters, shape = eqn.primitive.name, eqn.params, source.aval.shape
    axes: Any = None
    if name in IDENTITIES:
        axes = term.axes
    elif name == "transpose":
        axes = [term.axes[list(parameters["permutation"]).index(a)] for a in range(len(shape))]
    elif name == "broadcast_in_dim":
        places = zip(parameters["broadcast_dimensions"], shape, strict=True)
        axes = [term.axes[place] if length != 1 else () for place, length in places]
    elif name == "tile":
        lengths = [n for pair in zip(parameters["reps"], shape, strict=True) for n in pair]
        axes = (both := _regrouped(term.factors, lengths)) and both[1::2]
    elif (
        name == "squeeze"
        or (name == "reshape" and parameters["dimensions"] is None)
        # `einsum` sums over an axis of length 1.
        or (name == "reduce_sum" and source.aval.size == term.atom.aval.size)
    ):
        axes = _regrouped(term.factors, shape)
    return None if axes is None else Term(source, tuple(axes))


def before_index(term: Term, eqn: Any) -> Term | None:
    """The operand of `eqn`, if that takes one entry along some axes and all along the others."""
    name, axes = eqn.primitive.name, list(term.axes)
    if name not in ("slice", "dynamic_slice", "unstack") or not has_known_shape(eqn.invars[0]):
        return None
    source, *starts = eqn.invars
    shape, taken = source.aval.shape, list(term.atom.aval.shape)
    if name == "unstack":
        axes.insert(eqn.params["axis"], ())
        taken.insert(eqn.params["axis"], 1)
        starts = [eqn.outvars.index(term.atom)] * len(shape)
    for axis, start in enumerate(eqn.params.get("start_indices", starts)):
        if taken[axis] not in (1, shape[axis]):
            return None
        if taken[axis] != shape[axis]:
            axes[axis] = (Factor(shape[axis], can_split=False, index=start),)
    return Term(source, tuple(axes))


def before_product(term: Term, eqn: Any, contracted: Factor) -> list[Term]:
    """The operands of a `dot_general` that has one contracting axis longer than 1."""
    axes, operands = list(term.axes), []
    shared = [axes.pop(0) for _ in eqn.params["dimension_numbers"][1][0]]
    for atom, contracting, batch in zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True):
        known = dict(zip(batch, shared, strict=True))
        known |= {a: (contracted,) if atom.aval.shape[a] != 1 else () for a in contracting}
        own = [known[a] if a in known else axes.pop(0) for a in range(atom.aval.ndim)]
        operands.append(Term(atom, tuple(own)))
    return operands


def _regrouped(factors: list[Factor], shape: Sequence[int]) -> list[Axis] | None:
    axes = []
    for length in shape:
        axis = []
        while length > 1:
            factor = factors.pop(0)
            if length % factor.length:
                if factor.length % length or not factor.can_split:
                    return None
                factor.parts = Factor(length), Factor(factor.length // length)
                factor, rest = factor.parts
                factors.insert(0, rest)
            axis.append(factor)
            length //= factor.length
        axes.append(tuple(axis))
    return axes
