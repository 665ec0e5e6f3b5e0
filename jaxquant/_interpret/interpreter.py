"""The loop that evaluates a jaxpr, the table of its rules, and what a handler is.

Each equation goes to `Site.apply`. With a tracked operand, its primitive's rule runs, and the rules
of products call the handler. A primitive that has no rule, or whose rule declines, gets floats.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core, source_info_util

from jaxquant._arguments.shardings import split_leaves
from jaxquant._interpret.passes import Pass, Phase, phases
from jaxquant._interpret.product import Product
from jaxquant._interpret.tracked import (
    Leaf,
    Tracked,
    Value,
    gathered,
    has_axes,
    has_origin,
    values_of,
)
from jaxquant._types.declined import DeclinedError


class Rule(NamedTuple):
    # Takes a `Site`, the primitive's operands and its parameters. It may raise `DeclinedError`.
    function: Callable[..., Any]
    # Otherwise it serves any value that has an origin, as the rules of calls and products do.
    needs_axes: bool = True


RULES: dict[str, Rule] = {}


def rule(*primitives: str, needs_axes: bool = True) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(primitives, Rule(function, needs_axes)))
        return function

    return register


class Handler(abc.ABC):
    """Decides what a product with a tracked weight computes."""

    # If so it is hashable, and a jitted call is traced once for all equal handlers. If not, such a
    # call is inlined, so that the handler is shown its products each time.
    is_stateless = False
    # Whether to inline all other calls too, and to unroll loops over layers.
    unrolls = False
    # Whether floats may be written into a `QArray`. Their derivative runs the function again.
    allows_writes = True

    @abc.abstractmethod
    def product(self, site: Site, product: Product) -> Value:
        """The result of `site.eqn`. On a `DeclinedError`, the primitive gets floats."""

    def other(self, site: Site, operands: Sequence[Value]) -> Sequence[Value]:
        """The results of an equation that has no operand for a rule."""
        return site.bind(*map(values_of, operands))

    def equations(self, jaxpr: Any, within: Pass) -> Sequence[Any]:
        """Those to evaluate, among which one may stand for a group of the jaxpr's own."""
        return jaxpr.eqns

    def enters(self, eqn: Any) -> bool:
        """Whether the equation goes to its rule, though none of its operands is tracked."""
        return False

    def on_shards(
        self, shard_map: Any, body: Any, operands: Sequence[Any], ins: Any, outs: Any
    ) -> Sequence[jax.Array]:
        """Runs a `shard_map` with these specs, into which it may pass arrays of its own."""
        return shard_map(body, in_specs=ins, out_specs=outs)(*operands)


class Use(NamedTuple):
    """What became of a leaf at one equation."""

    leaf: Leaf
    primitive: str
    kind: Literal["product", "lookup", "update", "dequantized", "attention"]
    kernel: str | None = None
    reason: str | None = None
    # The leaf's axes that are (in) and (out), if it serves as a matrix or a table. Of an update,
    # `outputs` are those along which only a part is written.
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Place:
    """Tells apart all the times that the equations of a program run."""

    state: Any = None  # The handler's own arrays, since `shard_map` cannot close over them.
    # The ids of the equations, from the outermost call inwards.
    equations: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    # The step and the length of each loop. A `while` has the length None.
    steps: tuple[jax.Array, ...] = ()
    lengths: tuple[int | None, ...] = dataclasses.field(default=(), metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Interpreter:
    handler: Handler
    place: Place | None = None  # It is kept up only if one is given.
    within: Pass = Pass.VALUES
    # In order and without repeats, as JAX may trace the body of a loop twice.
    uses: dict[Use, None] = dataclasses.field(default_factory=dict)
    _traces: dict[Any, Trace] = dataclasses.field(default_factory=dict)

    def evaluate(self, jaxpr: Any, *arguments: Value) -> list[Value]:
        """`jaxpr` may be closed or not."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))
        eqns = self.handler.equations(jaxpr, self.within)
        shared = _shared_inputs(eqns)
        last_readers = {v: eqn for eqn in eqns for v in _variables(eqn.invars)}
        last_readers |= dict.fromkeys(_variables(jaxpr.outvars))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn, phase in zip(eqns, phases(eqns, self.within), strict=True):
            inputs = _variables(eqn.invars)
            site = Site(self._at(eqn, phase), eqn, phase, not shared.isdisjoint(inputs))
            with site.located():
                values.update(zip(eqn.outvars, site.apply(*map(read, eqn.invars)), strict=True))
            # Outside `jit`, these hold memory.
            for variable in inputs:
                if last_readers[variable] is eqn:
                    values.pop(variable, None)
        return list(map(read, jaxpr.outvars))

    def trace(self, jaxpr: Any, *arguments: Value) -> Trace:
        """Shows the form of the results, before anything is run or reported.

        It is made once for each form of the arguments, or nesting would double the work at each
        level.
        """
        leaves, structure = jax.tree.flatten((self.place, arguments))
        key = jaxpr, self.within, structure, *map(jax.typeof, leaves)
        if key not in self._traces:
            uses: dict[Use, None] = {}

            def evaluated(place: Place | None, *arguments: Value) -> list[Value]:
                own = dataclasses.replace(self, place=place, uses=uses)
                return list(map(gathered, own.evaluate(jaxpr, *arguments)))

            traced = jax.make_jaxpr(evaluated, return_shape=True)(self.place, *arguments)
            self._traces[key] = Trace(*traced, uses)
        return self._traces[key]

    def replay(self, jaxpr: Any, *arguments: Value) -> list[Value]:
        """`evaluate` by way of `trace`, whose results have no `rows`."""
        closed, results, uses = self.trace(jaxpr, *arguments)
        self.uses.update(uses)
        leaves = core.jaxpr_as_fun(closed)(*jax.tree.leaves((self.place, arguments)))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    def in_loop(self, step: jax.Array, length: int | None) -> Interpreter:
        place = self.place and dataclasses.replace(
            self.place, steps=(*self.place.steps, step), lengths=(*self.place.lengths, length)
        )
        return dataclasses.replace(self, place=place)

    def _at(self, eqn: Any, phase: Phase) -> Interpreter:
        place = self.place and dataclasses.replace(
            self.place, equations=(*self.place.equations, id(eqn))
        )
        return dataclasses.replace(self, place=place, within=phase.within)

    def note_dequantized(self, value: Tracked, primitive: str, reason: str) -> None:
        if has_axes(value) and not value.is_packed:
            return  # Such as a float base, which has nothing to dequantize.
        for leaf, _ in value.origins:
            self.uses[Use(leaf, primitive, "dequantized", reason=reason)] = None

    def returned(self, value: Value) -> Any:
        """A result, as the caller gets it."""
        if isinstance(value, Tracked) and has_axes(value):
            if value.is_whole:
                return value.gathered().array
            self.note_dequantized(value, "return", "it is returned in another shape")
        return values_of(value)


class Trace(NamedTuple):
    closed: Any
    results: list[Any]  # With shapes for leaves.
    uses: dict[Use, None]


class Site(NamedTuple):
    """One equation, as it is evaluated."""

    interpreter: Interpreter
    eqn: Any
    phase: Phase
    shares_input: bool  # Whether an operand feeds other products too.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def handler(self) -> Handler:
        return self.interpreter.handler

    @property
    def result(self) -> Any:
        """The type of its first result."""
        return self.eqn.outvars[0].aval

    @contextlib.contextmanager
    def located(self) -> Iterator[None]:
        """What is bound within it has the equation's source line, scope and context."""
        info = self.eqn.source_info
        names = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=names), self.eqn.ctx.manager:
            yield

    def apply(self, *operands: Any) -> Sequence[Value]:
        rule = RULES.get(self.name, Rule(_needs_values))
        try:
            is_tracked = any(map(has_axes if rule.needs_axes else has_origin, operands))
            if not is_tracked and (rule.needs_axes or not self.handler.enters(self.eqn)):
                return self.handler.other(self, operands)
            if rule.needs_axes:
                operands = tuple(x if has_axes(x) else values_of(x) for x in operands)
            return self._by_rule(rule.function, operands)
        except DeclinedError as error:
            reason = str(error)
        for operand in filter(has_origin, operands):
            self.interpreter.note_dequantized(operand, self.name, reason)
        return self.bind(*map(values_of, operands))

    def bind(self, *operands: Any) -> Sequence[jax.Array]:
        primitive = self.eqn.primitive
        return self._listed(primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params)))

    def dequantized(self, value: Any, reason: str) -> jax.Array:
        if has_axes(value):
            self.interpreter.note_dequantized(value, self.name, reason)
        return values_of(value)

    def sharded_as_expected(self, w: Tracked) -> Tracked:
        """For a primitive that may change an explicit sharding too."""
        sharding = self.result.sharding
        return w.placed(jax.reshard, sharding) if any(sharding.spec) or split_leaves(w) else w

    def report(
        self,
        w: Tracked,
        kind: Any,
        kernel: str | None = None,
        reason: str | None = None,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] = (),
    ) -> None:
        for origin in w.origins:
            axes = origin.behind(inputs), origin.behind(outputs)
            self.interpreter.uses[Use(origin.leaf, self.name, kind, kernel, reason, *axes)] = None

    def _by_rule(self, function: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Value]:
        results = self._listed(function(self, *operands, **_parameters_for(function, self.eqn)))
        found = [y if isinstance(y, Tracked) else jax.typeof(y) for y in results]
        expected = [variable.aval for variable in self.eqn.outvars]
        if [(y.shape, y.dtype) for y in found] != [(y.shape, y.dtype) for y in expected]:
            raise DeclinedError(f"`{self.name}` gives another type in this version of JAX")
        return results

    def _listed(self, results: Any) -> Sequence[Any]:
        return results if self.eqn.primitive.multiple_results else [results]


def _needs_values(site: Site, *_: Any, **__: Any) -> None:
    raise DeclinedError(f"`{site.name}` needs its values")


def _parameters_for(function: Callable[..., Any], eqn: Any) -> dict[str, Any]:
    """A parameter that the rule was not written for may change the meaning, unless it is None."""
    names, required, takes_any = _keywords(function)
    given = {k: v for k, v in eqn.params.items() if k in names or v is not None}
    if changed := (set() if takes_any else given.keys() - names) | (required - given.keys()):
        raise DeclinedError(f"the rule for `{eqn.primitive.name}` does not cover `{min(changed)}`")
    return given


@cache
def _keywords(function: Callable[..., Any]) -> tuple[set[str], set[str], bool]:
    signature = inspect.getfullargspec(function)
    names = set(signature.kwonlyargs)
    return names, names - set(signature.kwonlydefaults or ()), signature.varkw is not None


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _shared_inputs(eqns: Sequence[Any]) -> set[Any]:
    """The variables that feed several products, perhaps through a cast for each."""
    sources: dict[Any, Any] = {}
    fed = []
    for eqn in eqns:
        if eqn.primitive.name == "convert_element_type":
            sources.update(zip(eqn.outvars, _variables(eqn.invars), strict=False))
        elif eqn.primitive.name == "dot_general":
            fed += _variables(eqn.invars)
    counts = Counter(sources.get(variable, variable) for variable in fed)
    return {variable for variable in fed if counts[sources.get(variable, variable)] > 1}
