"""A traced program, cut after each of its effects or by size, to be run a stage at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxquant._interpret.product import PRODUCTS


class Stage(NamedTuple):
    """Its state maps the variables that depend on the data to their values."""

    # Functions of the parameters alone, such as a cast of a weight, are in `prelude`. So they are
    # computed once for all data, and from the parameters as they are by then. It is jitted, so that
    # XLA computes only the layer that the stage takes of a stack.
    prelude: Any
    consts: list[Any]
    positions: list[int]  # Of the parameters that the prelude takes after those.
    body: Callable[..., list[Any]]
    reads: list[Any]
    writes: list[Any]
    ends: list[Any]  # What no later stage reads.

    def constants(self, parameter: Callable[[int], Any]) -> list[Any]:
        return self.prelude(*self.consts, *map(parameter, self.positions))

    def advance(self, constants: Sequence[Any], state: MutableMapping[Any, Any]) -> None:
        results = self.body(*constants, *(state[variable] for variable in self.reads))
        for variable in self.ends:
            del state[variable]
        state.update(zip(self.writes, results, strict=True))


class Staged:
    """The first `count` arguments of `closed` are parameters, and the others data.

    With `most_bytes`, it is also cut where a stage's weights and products would take more.
    """

    def __init__(self, closed: Any, count: int, most_bytes: float = math.inf) -> None:
        self._jaxpr = jaxpr = closed.jaxpr
        self._consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        self._positions = {variable: i for i, variable in enumerate(jaxpr.invars[:count])}
        self._compiled: dict[Hashable, Any] = {}
        self._data = jaxpr.invars[count:]
        self.results = jaxpr.outvars  # The last state holds them.
        varying = {*self._data, *self.results}
        # The equations without data, each with its place, by the variables that they make.
        self._fixed: dict[Any, tuple[int, Any]] = {}
        eqns = []
        for place, eqn in enumerate(_needed(jaxpr.eqns, self.results)):
            if eqn.effects or not varying.isdisjoint([*_inputs([eqn]), *eqn.outvars]):
                varying.update(eqn.outvars)
                eqns.append(eqn)
            else:
                self._fixed.update(dict.fromkeys(eqn.outvars, (place, eqn)))

        self.stages: list[Stage] = []
        self._live: set[Any] = set(self.results)
        for body in reversed(
            _cut(eqns if closed.effects else _depth_first(eqns), varying, most_bytes)
        ):
            # Such as the zeros that a gather's gradient is added to, which XLA need not store.
            makers = {
                place: eqn
                for place, eqn in filter(None, map(self._fixed.get, _inputs(body)))
                if not _inputs([eqn])
            }
            body = [*makers.values(), *body]
            reads = [variable for variable in _inputs(body) if variable in varying]
            fixed = [variable for variable in _inputs(body) if variable not in varying]
            writes = [v for eqn in body for v in eqn.outvars if v in self._live]
            ends = [variable for variable in reads if variable not in self._live]
            self._live = self._live.difference(writes).union(reads)
            run = self._jitted([*fixed, *reads], body, writes)
            self.stages.append(Stage(*self._prelude(fixed), run, reads, writes, ends))
        self.stages.reverse()

    def start(self, data: Sequence[Any]) -> Mapping[Any, Any]:
        """The state before the first stage."""
        return {v: x for v, x in zip(self._data, data, strict=True) if v in self._live}

    def _prelude(self, results: list[Any]) -> tuple[Any, list[Any], list[int]]:
        """Those of layers differ only in an index, so without it they are compiled once."""
        eqns, values = _without_literals(self._makers(results))
        made = {variable for eqn in eqns for variable in eqn.outvars}
        given = [v for v in dict.fromkeys([*_inputs(eqns), *results]) if v not in made]
        values |= {v: self._consts[v] for v in given if v in self._consts}
        parameters = [variable for variable in given if variable in self._positions]
        run = self._jitted([*values, *parameters], eqns, results)
        return run, list(values.values()), [self._positions[v] for v in parameters]

    def _makers(self, variables: list[Any]) -> list[Any]:
        """The equations without data that these depend on, in order."""
        found: dict[int, Any] = {}
        wanted = list(variables)
        while wanted:
            place, eqn = self._fixed.get(wanted.pop(), (-1, None))
            if eqn is not None and place not in found:
                found[place] = eqn
                wanted += _inputs([eqn])
        return [found[place] for place in sorted(found)]

    def _jitted(self, inputs: list[Any], eqns: list[Any], outputs: list[Any]) -> Any:
        """One function serves all layers that are alike, and so is compiled once."""
        effects = frozenset().union(*(eqn.effects for eqn in eqns))
        debug_info = self._jaxpr.debug_info.with_unknown_names()
        part = core.Jaxpr((), inputs, outputs, eqns, effects, debug_info)
        run = jax.jit(lambda *arrays: jax.core.eval_jaxpr(part, (), *arrays))
        return self._compiled.setdefault(_form(inputs, eqns, outputs), run)


def _inputs(eqns: Sequence[Any]) -> list[Any]:
    """The variables that `eqns` read and do not make."""
    made = {variable for eqn in eqns for variable in eqn.outvars}
    atoms = (atom for eqn in eqns for atom in eqn.invars if not isinstance(atom, core.Literal))
    return [variable for variable in dict.fromkeys(atoms) if variable not in made]


def _without_literals(eqns: Sequence[Any]) -> tuple[list[Any], dict[Any, Any]]:
    """With a new variable for each literal, and the values of those."""
    values = {}

    def variable(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        values[new := core.Var(atom.aval)] = atom.val
        return new

    return [eqn.replace(invars=list(map(variable, eqn.invars))) for eqn in eqns], values


def _form(inputs: list[Any], eqns: list[Any], outputs: list[Any]) -> Hashable:
    """Equal for programs that differ only in the names of their variables."""
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val).tobytes()
        return numbers.setdefault(atom, len(numbers))

    def numbered(atoms: Sequence[Any]) -> Hashable:
        return tuple((name(atom), atom.aval) for atom in atoms)

    def step(eqn: Any) -> Hashable:
        parameters = ((key, _as_key(value)) for key, value in eqn.params.items())
        return eqn.primitive, *parameters, eqn.ctx, numbered([*eqn.invars, *eqn.outvars])

    return numbered(inputs), *map(step, eqns), numbered(outputs)


def _as_key(value: Any) -> Hashable:
    """The rule of a custom derivative may hold any object."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _cut(eqns: Sequence[Any], varying: set[Any], most_bytes: float) -> list[list[Any]]:
    bodies: list[list[Any]] = []
    room = -math.inf
    for eqn in eqns:
        large = [variable for variable in _inputs([eqn]) if variable not in varying]
        large += eqn.outvars if eqn.primitive.name in PRODUCTS else []
        size = sum(v.aval.size * v.aval.dtype.itemsize for v in large if hasattr(v.aval, "size"))
        if room == -math.inf or size > max(room, 0):
            bodies.append([])
            room = most_bytes
        bodies[-1].append(eqn)
        room = -math.inf if eqn.effects else room - size
    return bodies


def _depth_first(eqns: Sequence[Any]) -> list[Any]:
    """Each as soon as it can run, so that one weight's gradient is reduced before the next."""
    made = {variable for eqn in eqns for variable in eqn.outvars}
    waiting = {id(eqn): made.intersection(_inputs([eqn])) for eqn in eqns}
    readers = defaultdict(list)
    for eqn in reversed(eqns):
        for variable in waiting[id(eqn)]:
            readers[variable].append(eqn)
    ordered, ready = [], [eqn for eqn in reversed(eqns) if not waiting[id(eqn)]]
    while ready:
        ordered.append(eqn := ready.pop())
        for variable in eqn.outvars:
            for reader in readers[variable]:
                waiting[id(reader)].remove(variable)
                ready += [] if waiting[id(reader)] else [reader]
    return ordered


def _needed(eqns: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Those that have effects, or that effects or the results depend on."""
    wanted = set(results)
    kept = []
    for eqn in reversed(eqns):
        if eqn.effects or not wanted.isdisjoint(eqn.outvars):
            wanted.update(_inputs([eqn]))
            kept.append(eqn)
    return kept[::-1]
