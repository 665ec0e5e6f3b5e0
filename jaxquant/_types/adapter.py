"""A frozen weight with a low-rank adapter."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from jaxquant._types.frozen import freeze, thaw
from jaxquant._types.qarray import QArray
from jaxquant._types.stand_in import StandIn

Base = QArray | jax.Array


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapted(StandIn):
    """What `add_adapters` makes. It stands for `base + scale * up @ down`.

    With the base's axes in their stored order, (*stack, *out, *in), `up` is (*stack, *out, rank)
    and `down` is (*stack, rank, *in). Both are None for a base that is only frozen. Its `@` needs
    the interpreter, so `_training/adapters.py` defines that.
    """

    down: Any
    up: Any
    scale: float
    base: Base
    # The structure of the Flax `Variable` whose place this takes. Each factor then has its own.
    _box: Any = None
    # The path of the first of a tied weight's places. The others have no factors of their own.
    _tie: str | None = None

    _REFUSAL = (
        "A weight with an adapter is not an array. Run its model through "
        "`jaxquant.quantized(fn)`, or use `jaxquant.merge_adapters`."
    )

    def tree_flatten(self) -> tuple[Any, Any]:
        # After `nnx.split`, the structure is all that is left of this node.
        base = freeze(self.base, "structure", keeps_alive=self._box is not None)
        return (self.down, self.up), (self.scale, base, self._box, self._tie)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        factors, static = self.tree_flatten()
        # Under the same names, Orbax would skip the factors that a checkpoint has for this place.
        names = ("tied_down", "tied_up") if self._borrows else ("down", "up")
        return list(zip(map(GetAttrKey, names), factors, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, factors: Any) -> "Adapted":
        (down, up), (scale, base, box, tie) = factors, static
        return cls(down, up, scale, thaw(base), box, tie)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 had the base in a holder.
        if "_base" in state:
            state["base"] = state.pop("_base").tree()
        vars(self).update(state)

    @property
    def _borrows(self) -> bool:
        return self._tie is not None and self.up is None

    def thawed_base(self) -> Base:
        """The base to compute with. XLA must not fold constants that may expand to floats."""
        return jax.lax.optimization_barrier(self.base)

    def _boxed(self, weight: Any) -> Any:
        """What the model expects in this place."""
        return weight if self._box is None else self._box.unflatten([weight])

    def __repr__(self) -> str:
        if not hasattr(self.up, "shape"):
            return f"Adapted({self.base}, down={self.down!r}, up={self.up!r})"
        return f"Adapted({self.base}, rank={self.up.shape[-1]})"


def with_tied_factors(keys: Sequence[tuple[Hashable, ...]], leaves: Iterable[Any]) -> list[Any]:
    """The leaves of a tree, with the factors of a tied adapter at each of its places."""
    places = list(zip(keys, leaves, strict=True))
    tied = [(at, w) for at, w in places if isinstance(w, Adapted) and w._tie is not None]

    def completed(place: tuple[Hashable, ...], w: Any) -> Any:
        if not (isinstance(w, Adapted) and w._borrows):
            return w
        owners = {at: other for at, other in tied if other._tie == w._tie and not other._borrows}
        if not owners:
            return w
        owner = owners[nearest(owners, place)]
        return dataclasses.replace(w, down=owner.down, up=owner.up)

    return [completed(*place) for place in places]


def nearest(places: Iterable[tuple[Hashable, ...]], to: tuple[Hashable, ...]) -> Any:
    """A tree may hold two copies of a model, and then a tie means the nearer one."""
    return max(places, key=lambda at: sum(at[:depth] == to[:depth] for depth in range(1, len(to))))
