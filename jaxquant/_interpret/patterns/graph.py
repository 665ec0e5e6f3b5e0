"""A jaxpr's equations with its small calls inlined, so that a pattern can span those."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# `jnp.where` is such a call. Inlining larger ones too could take exponential time.
_MOST_INLINED = 100
_FLAT: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

IDENTITIES = "copy", "name", "pvary"
MOVES = *IDENTITIES, "broadcast_in_dim", "reshape", "squeeze", "tile", "transpose"
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*MOVES, "convert_element_type"], lambda x: x),
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "pow", "sub")},
    "div": lambda x, y: x / y,
    "rsqrt": lambda x: x**-0.5,
    "sqrt": np.sqrt,
}


class Group(NamedTuple):
    """Equations that one new equation stands for."""

    eqns: list[Any]  # In order. Only the last one's results are read outside.
    replacement: Any


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._calls = [(eqn, _inlined(eqn)) for eqn in jaxpr.eqns]
        self.makers: dict[Any, Any] = {}
        # None reads the jaxpr's results.
        self._readers = defaultdict(set, {v: {None} for v in variables(jaxpr.outvars)})
        self.eqns: list[Any] = []  # Without the dead ones.
        for eqn in reversed([eqn for _, inlined in self._calls for eqn in inlined]):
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

    def constant(self, atom: Any) -> float | None:
        """The one number that it is known to be full of."""
        if isinstance(atom, core.Literal):
            return float(atom.val) if not atom.aval.shape and _is_real(atom) else None
        return self._constants.get(atom)

    def only_for(self, last: Any, eqns: Iterable[Any], kept: Iterable[Any]) -> list[Any]:
        """`last`, and those of `eqns` that serve it alone and make no variable that is `kept`."""
        found, kept = {last: None}, set(variables(kept))
        for eqn in sorted(eqns, key=self._places.__getitem__, reverse=True):
            readers = (reader for v in eqn.outvars for reader in self._readers.get(v, ()))
            if kept.isdisjoint(eqn.outvars) and all(reader in found for reader in readers):
                found[eqn] = None
        return list(reversed(found))

    def replaced(self, groups: Sequence[Group]) -> list[Any]:
        """The jaxpr's equations. A call stays whole unless a group needs what is within it."""
        replacements = {group.eqns[-1]: group.replacement for group in groups}
        absorbed = {eqn for group in groups for eqn in group.eqns[:-1]}
        opened = absorbed.union(replacements)
        needed = {v for eqn in replacements.values() for v in variables(eqn.invars)}
        opened.update(map(self.maker, needed.difference(*(c.outvars for c, _ in self._calls))))
        gone = {v for eqn in absorbed for v in eqn.outvars}
        eqns = []
        for call, inlined in self._calls:
            if opened.isdisjoint(inlined) and gone.isdisjoint(variables(call.invars)):
                eqns.append(call)
                continue
            for eqn in inlined:
                if eqn in self._places and eqn not in absorbed:
                    eqns.append(replacements.get(eqn, eqn))
                else:
                    gone.update(eqn.outvars)
        return eqns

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


def _inlined(call: Any) -> list[Any]:
    """The equations within a small `jit`, on variables of their own. Any other stays as it is."""
    if call.primitive.name != "jit" or call.effects or not _is_plain(call.params):
        return [call]
    jaxpr = getattr(call.params["jaxpr"], "jaxpr", call.params["jaxpr"])
    if jaxpr not in _FLAT:
        _FLAT[jaxpr] = [inner for eqn in jaxpr.eqns for inner in _inlined(eqn)]
    made = set(variables(jaxpr.outvars)).difference(jaxpr.invars)
    if len(_FLAT[jaxpr]) > _MOST_INLINED or jaxpr.constvars or len(made) < len(jaxpr.outvars):
        return [call]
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

    return list(map(copy, _FLAT[jaxpr]))


def _is_plain(parameters: dict[str, Any]) -> bool:
    shardings = *parameters["in_shardings"], *parameters["out_shardings"]
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not is_placed and not any(parameters["donated_invars"])
