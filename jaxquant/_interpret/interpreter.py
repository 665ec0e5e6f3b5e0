"""The one loop that evaluates a jaxpr whose floats may be `Weight`s or `FloatWeight`s."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core, source_info_util

from jaxquant._arguments.shardings import split_leaves
from jaxquant._interpret.float_weight import (
    Loop,
    Place,
    Swap,
    derived,
    has_path,
    plain,
)
from jaxquant._interpret.passes import Pass, Phase, phases
from jaxquant._interpret.weight import Leaf, Value, Weight, is_weight
from jaxquant._ops.products.activations import Activations
from jaxquant._types.declined import DeclinedError

# Each takes a `Site`, the primitive's operands and its parameters. A `DeclinedError` declines.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
FLOAT_RULES: dict[str, Rule] = {}


def _register(tables: Sequence[dict[str, Rule]], *primitives: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for table in tables:
            table.update(dict.fromkeys(primitives, function))
        return function

    return register


rule = partial(_register, [RULES])
float_rule = partial(_register, [FLOAT_RULES])
# For a primitive that only hands its operands to a jaxpr.
call_rule = partial(_register, [RULES, FLOAT_RULES])


class Use(NamedTuple):
    """What became of a leaf at one place."""

    leaf: Leaf
    primitive: str
    kind: Literal["product", "lookup", "update", "dequantized"]
    kernel: str | None = None
    reason: str | None = None
    # The leaf's axes that are (in) and (out), if it serves as a matrix or a table.
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Settings(NamedTuple):
    activations: Activations = Activations()
    # Calibrates static ranges: is shown each weight's `input_low` and input, which stays float.
    watch: Callable[[jax.Array, jax.Array], None] | None = None
    # Gathers statistics: is shown those numbers as (B, any), the rows (B, M, K) that they meet,
    # and whether the rows' order is fixed. Products are then of floats, and calls and loops over
    # layers are written out, so that the program can be cut between them.
    observe: Callable[[jax.Array, jax.Array, bool], None] | None = None
    # Training: takes over the products of `FloatWeight`s.
    swap: Swap | None = None


@dataclasses.dataclass(frozen=True)
class Interpreter:
    settings: Settings
    # In order and without repeats, as JAX may trace the body of a loop twice.
    uses: dict[Use, None] = dataclasses.field(default_factory=dict)
    # Where a `FloatWeight` could not be followed: its path, the primitive and the reason.
    lost: dict[tuple[str, str, str], None] = dataclasses.field(default_factory=dict)
    place: Place = dataclasses.field(default_factory=Place)
    within: Pass = Pass.VALUES
    _traces: dict[Any, "Trace"] = dataclasses.field(default_factory=dict)

    def evaluate(self, jaxpr: Any, *arguments: Value) -> list[Value]:
        """`jaxpr` may be closed or not."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))
        shared = _shared_inputs(jaxpr)
        last_readers = {v: eqn for eqn in jaxpr.eqns for v in _variables(eqn.invars)}
        last_readers |= dict.fromkeys(_variables(jaxpr.outvars))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn, phase in zip(jaxpr.eqns, phases(jaxpr.eqns, self.within), strict=True):
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            interpreter = dataclasses.replace(self._at(eqn), within=phase.within)
            site = Site(interpreter, eqn, shared.intersection(_variables(eqn.invars)), phase)
            with source, eqn.ctx.manager:
                values.update(zip(eqn.outvars, site.apply(*map(read, eqn.invars)), strict=True))
            # Outside `jit`, these hold memory.
            for variable in _variables(eqn.invars):
                if last_readers[variable] is eqn:
                    values.pop(variable, None)
        return list(map(read, jaxpr.outvars))

    def trace(self, jaxpr: Any, *arguments: Value) -> "Trace":
        """Shows the form of the results, before anything is run or reported.

        It is made once for each form of the arguments, or nesting would double the work at each
        level.
        """
        leaves, structure = jax.tree.flatten((self.place, arguments))
        key = jaxpr, self.within, structure, *map(jax.typeof, leaves)
        if key not in self._traces:
            own = dataclasses.replace(self, uses={}, lost={})

            def evaluated(place: Place, *arguments: Value) -> list[Value]:
                results = dataclasses.replace(own, place=place).evaluate(jaxpr, *arguments)
                return [y.gathered() if isinstance(y, Weight) else y for y in results]

            traced = jax.make_jaxpr(evaluated, return_shape=True)(self.place, *arguments)
            self._traces[key] = Trace(*traced, own)
        return self._traces[key]

    def replay(self, jaxpr: Any, *arguments: Value) -> list[Value]:
        """`evaluate` by way of `trace`, whose results have no `rows`."""
        closed, results, own = self.trace(jaxpr, *arguments)
        self.uses.update(own.uses)
        self.lost.update(own.lost)
        leaves = core.jaxpr_as_fun(closed)(*jax.tree.leaves((self.place, arguments)))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    def in_loop(self, step: jax.Array, length: int | None) -> "Interpreter":
        return self._moved(loops=(*self.place.loops, Loop(step, length)))

    def _at(self, eqn: Any) -> "Interpreter":
        return self._moved(equations=(*self.place.equations, id(eqn)))

    def _moved(self, **changes: Any) -> "Interpreter":
        if not self.settings.swap:
            return self
        return dataclasses.replace(self, place=dataclasses.replace(self.place, **changes))

    def dequantized(self, value: Any, primitive: str, reason: str) -> jax.Array:
        if not isinstance(value, Weight):
            return plain(value)
        for leaf, _ in value.origins:
            self.uses[Use(leaf, primitive, "dequantized", reason=reason)] = None
        return value.values()

    def returned(self, value: Any) -> Any:
        """A result, as the caller gets it."""
        if isinstance(value, Weight) and value.is_whole:
            return value.gathered().array
        return self.dequantized(value, "return", "it is returned in another shape")


class Trace(NamedTuple):
    closed: Any
    results: list[Any]  # With shapes for leaves.
    interpreter: Interpreter  # It holds their uses.


class Site(NamedTuple):
    """One equation, as it is evaluated."""

    interpreter: Interpreter
    eqn: Any
    shared: set[Any]  # Those of its variables that feed other products too.
    phase: Phase

    @property
    def result(self) -> Any:
        """The type of its first result."""
        return self.eqn.outvars[0].aval

    def apply(self, *operands: Any) -> Sequence[Value]:
        name = self.eqn.primitive.name
        if any(map(is_weight, operands)):
            rules = RULES
            if name not in RULES or RULES[name] is not FLOAT_RULES.get(name):
                operands = tuple(map(plain, operands))
        elif name in FLOAT_RULES and any(map(has_path, operands)):
            rules = FLOAT_RULES
        else:
            results = self.bind(*map(plain, operands))
            return derived(results, operands) if self.interpreter.settings.swap else results
        try:
            return self._by_rule(rules, *operands)
        except DeclinedError as error:
            reason = str(error)
        self.interpreter.lost.update(
            {(path, name, reason): None for w in filter(has_path, operands) for path in w.paths}
        )
        return self.bind(*(self.dequantized(operand, reason) for operand in operands))

    def bind(self, *operands: Any) -> Sequence[jax.Array]:
        primitive = self.eqn.primitive
        return self._listed(primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params)))

    def dequantized(self, value: Any, reason: str) -> jax.Array:
        return self.interpreter.dequantized(value, self.eqn.primitive.name, reason)

    def sharded_as_expected(self, weight: Weight) -> Weight:
        """For a primitive that may change an explicit sharding too."""
        sharding = self.result.sharding
        if not (any(sharding.spec) or split_leaves(weight)):
            return weight
        return weight.placed(jax.reshard, sharding)

    def report(
        self,
        weight: Weight,
        kind: Any,
        kernel: str | None = None,
        reason: str | None = None,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] = (),
    ) -> None:
        for origin in weight.origins:
            axes = origin.behind(inputs), origin.behind(outputs)
            use = Use(origin.leaf, self.eqn.primitive.name, kind, kernel, reason, *axes)
            self.interpreter.uses[use] = None

    def _by_rule(self, rules: dict[str, Rule], *operands: Any) -> Sequence[Value]:
        name = self.eqn.primitive.name
        if name not in rules:
            raise DeclinedError(f"`{name}` needs its values")
        parameters = _parameters_for(rules[name], self.eqn)
        results = self._listed(rules[name](self, *operands, **parameters))
        expected = [variable.aval for variable in self.eqn.outvars]
        if [(a.shape, a.dtype) for a in expected] != [_type_of(result) for result in results]:
            raise DeclinedError(f"`{name}` gives another type in this version of JAX")
        return results

    def _listed(self, results: Any) -> Sequence[Any]:
        return results if self.eqn.primitive.multiple_results else [results]


def _type_of(value: Any) -> tuple[Any, Any]:
    array = value if is_weight(value) else jax.typeof(plain(value))
    return array.shape, array.dtype


def _parameters_for(function: Rule, eqn: Any) -> dict[str, Any]:
    """A parameter that the rule was not written for may change the meaning, unless it is None."""
    names, required, takes_any = _keywords(function)
    given = {k: v for k, v in eqn.params.items() if k in names or v is not None}
    if changed := (set() if takes_any else given.keys() - names) | (required - given.keys()):
        raise DeclinedError(f"the rule for `{eqn.primitive.name}` does not cover `{min(changed)}`")
    return given


@cache
def _keywords(function: Rule) -> tuple[set[str], set[str], bool]:
    signature = inspect.getfullargspec(function)
    names = set(signature.kwonlyargs)
    return names, names - set(signature.kwonlydefaults or ()), signature.varkw is not None


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _shared_inputs(jaxpr: Any) -> set[Any]:
    """The variables that feed several products, perhaps through a cast for each."""
    sources: dict[Any, Any] = {}
    fed = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "convert_element_type":
            sources.update(zip(eqn.outvars, _variables(eqn.invars), strict=False))
        elif eqn.primitive.name == "dot_general":
            fed += _variables(eqn.invars)
    counts = Counter(sources.get(variable, variable) for variable in fed)
    return {variable for variable in fed if counts[sources.get(variable, variable)] > 1}
