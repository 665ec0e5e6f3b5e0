"""A jaxpr's equations with its small calls inlined, so that a pattern can span those."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# `jnp.where` is such a call. Inlining larger ones too could take exponential time.
_MOST_INLINED = 100
_SIZES: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# The one function with a derivative of its own that is known to have the usual one.
_SOFTMAX = f"_softmax at {inspect.getfile(inspect.unwrap(jax.nn.softmax))}:"

IDENTITIES = "copy", "name", "pvary"
MOVES = *IDENTITIES, "broadcast_in_dim", "reshape", "squeeze", "tile", "transpose"
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*MOVES, "convert_element_type"], lambda x: x),
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "pow", "sub")},
    "div": lambda x, y: x / y,
    "rsqrt": lambda x: x**-0.5,
    "sqrt": np.sqrt,
}


class _Node(NamedTuple):
    eqn: Any
    children: list[_Node]  # Those of a call that is inlined.

    @property
    def leaves(self) -> list[Any]:
        return [leaf for child in self.children for leaf in child.leaves] or [self.eqn]


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._nodes = list(map(_inlined, jaxpr.eqns))
        self._roots = {eqn: i for i, node in enumerate(self._nodes) for eqn in node.leaves}
        self.makers: dict[Any, Any] = {}
        # None reads the jaxpr's results.
        self._readers = defaultdict(set, {v: {None} for v in variables(jaxpr.outvars)})
        self.eqns: list[Any] = []  # Without the dead ones.
        for eqn in reversed(self._roots):
            if eqn.effects or any(v in self._readers for v in eqn.outvars):
                self.eqns.append(eqn)
                self.makers.update(dict.fromkeys(eqn.outvars, eqn))
                for variable in variables(eqn.invars):
                    self._readers[variable].add(eqn)
        self.eqns.reverse()
        self._places = {eqn: place for place, eqn in enumerate(self.eqns)}
        self._constants: dict[Any, float] = {}
        for eqn in self.eqns:
            self._fold(eqn)

    def maker(self, atom: Any) -> Any:
        return None if isinstance(atom, core.Literal) else self.makers.get(atom)

    def only_reader(self, variable: Any) -> Any:
        """None if there are several, or if it is a result."""
        first, *others = self._readers[variable]
        return None if others else first

    def constant(self, atom: Any) -> float | None:
        """The one number that it is known to be full of."""
        if isinstance(atom, core.Literal):
            return float(atom.val) if not np.ndim(atom.val) and _is_real(atom) else None
        return self._constants.get(atom)

    def only_for(self, last: Any, eqns: Iterable[Any], kept: Iterable[Any]) -> list[Any]:
        """`last`, and those of `eqns` that serve it alone and make no variable that is `kept`."""
        found, kept = {last: None}, set(variables(kept))
        for eqn in sorted(eqns, key=self._places.__getitem__, reverse=True):
            readers = (reader for v in eqn.outvars for reader in self._readers.get(v, ()))
            if kept.isdisjoint(eqn.outvars) and all(reader in found for reader in readers):
                found[eqn] = None
        return list(reversed(found))

    def as_written(self, eqns: list[Any]) -> list[Any]:
        """These equations, within their calls again where they make up a whole one."""
        nodes = (self._nodes[i] for i in dict.fromkeys(map(self._roots.__getitem__, eqns)))
        return list(self._outlined(nodes, set(eqns), {}, ()))

    def replaced(self, groups: Mapping[Any, list[Any]]) -> list[Any]:
        """The jaxpr's equations, with each key in place of the last of its group."""
        kept = set(self.eqns).difference(*groups.values())
        needed = {variable for eqn in groups for variable in eqn.invars}
        replacements = {eqns[-1]: eqn for eqn, eqns in groups.items()}
        return list(self._outlined(self._nodes, kept, replacements, needed))

    def _outlined(
        self, nodes: Iterable[_Node], kept: set[Any], new: Mapping[Any, Any], needed: Container[Any]
    ) -> Iterator[Any]:
        for node in nodes:
            live = [eqn for eqn in node.leaves if eqn in self._places]
            inner = {v for eqn in live for v in eqn.outvars}.difference(node.eqn.outvars)
            # An operand that the call ignores may no longer be computed.
            read = {v for eqn in live for v in variables(eqn.invars)}
            is_whole = (
                live and kept.issuperset(live) and read.issuperset(variables(node.eqn.invars))
            )
            if node.eqn in new:
                yield new[node.eqn]
            elif is_whole and not any(variable in needed for variable in inner):
                yield node.eqn
            else:
                yield from self._outlined(node.children, kept, new, needed)

    def _fold(self, eqn: Any) -> None:
        function = _FOLDED.get(eqn.primitive.name)
        if function is None or None in (numbers := list(map(self.constant, eqn.invars))):
            return
        (result,) = eqn.outvars
        is_float = jax.dtypes.issubdtype(result.aval.dtype, np.floating)
        if is_float or eqn.primitive.name in MOVES:
            with np.errstate(all="ignore"):
                number = function(*map(np.float64, numbers))
                self._constants[result] = float(number.astype(result.aval.dtype))


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_real(atom: Any) -> bool:
    kinds = np.floating, np.integer, np.bool_
    return any(jax.dtypes.issubdtype(atom.aval.dtype, kind) for kind in kinds)


def _inlined(call: Any) -> _Node:
    """The equations within it have variables of their own."""
    if (jaxpr := _body(call)) is None:
        return _Node(call, [])
    renamed = dict(zip((*jaxpr.invars, *jaxpr.outvars), (*call.invars, *call.outvars), strict=True))

    def own(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom
        return renamed[atom] if atom in renamed else renamed.setdefault(atom, core.Var(atom.aval))

    def copy(eqn: Any) -> Any:
        names = call.source_info.name_stack + eqn.source_info.name_stack
        return eqn.replace(
            invars=list(map(own, eqn.invars)),
            outvars=list(map(own, eqn.outvars)),
            source_info=eqn.source_info.replace(name_stack=names),
        )

    return _Node(call, [_inlined(copy(eqn)) for eqn in jaxpr.eqns])


def _body(call: Any) -> Any:
    """The jaxpr of a small call that means no more than its equations do, or None."""
    if call.primitive.name not in ("jit", "custom_jvp_call") or call.effects:
        return None
    (jaxpr,), parameters = core.jaxprs_in_params(call.params), call.params
    if call.primitive.name == "jit":
        shardings = *parameters["in_shardings"], *parameters["out_shardings"]
        is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        is_plain = not is_placed and not any(parameters["donated_invars"])
    else:
        is_plain = jaxpr.debug_info.func_src_info.startswith(_SOFTMAX)
    made = set(variables(jaxpr.outvars)).difference(jaxpr.invars)
    is_closed = not jaxpr.constvars and len(made) == len(jaxpr.outvars)
    return jaxpr if is_plain and is_closed and _size(jaxpr) <= _MOST_INLINED else None


def _size(jaxpr: Any) -> int:
    if jaxpr not in _SIZES:
        bodies = map(_body, jaxpr.eqns)
        _SIZES[jaxpr] = sum(1 if body is None else _size(body) for body in bodies)
    return _SIZES[jaxpr]
