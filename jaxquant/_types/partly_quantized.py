"""A stack of layers, of which some stay floats."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartlyQuantized:
    """It stands for `base + (where * floats).sum(0)`. `base` has zeros for the k float layers.

    base (layers, out, in)     where (k, layers, 1, 1)     floats (k, 1, out, in)
    """

    base: QArray
    where: jax.Array
    floats: jax.Array

    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def size(self) -> int:
        return self.base.size

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A stack with float layers is not an array. Run its model through "
            "`jaxquant.quantized(fn)`, or use `jaxquant.dequantize_tree`."
        )

    def __repr__(self) -> str:
        return f"PartlyQuantized({self.base}, floats={getattr(self.floats, 'shape', self.floats)})"
