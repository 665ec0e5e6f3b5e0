"""A weight that has floats beside its codes."""

import dataclasses

import jax

from jaxquant._types.qarray import QArray
from jaxquant._types.stand_in import StandIn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartlyQuantized(StandIn):
    """A stack with k float layers is `base + (where * floats).sum(0)`. `base` has zeros for those.

    base (layers, out, in)     where (k, layers, 1, 1)     floats (k, 1, out, in)

    A tied embedding under a recipe has no `where`. Products read `base`, and lookups `floats`.
    """

    base: QArray
    where: jax.Array | None
    floats: jax.Array

    _REFUSAL = (
        "A weight with floats beside its codes is not an array. Run its model through "
        "`jaxquant.quantized(fn)`, or use `jaxquant.dequantize_tree`."
    )

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return f"PartlyQuantized({self.base}, floats={getattr(self.floats, 'shape', self.floats)})"


def has_float_layers(x: object) -> bool:
    return isinstance(x, PartlyQuantized) and x.where is not None
