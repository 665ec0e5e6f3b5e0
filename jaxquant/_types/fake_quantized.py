"""A weight in training whose input is quantized too."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jaxquant._types.groups import Shape
from jaxquant._types.input_spec import ActivationSetting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FakeQuantized:
    """Floats, with what a `QArray` would say about its input. `quantized` acts on that."""

    values: jax.Array
    # A static range for each matrix, or None. They broadcast against `values`.
    low: jax.Array | None
    high: jax.Array | None
    activations: ActivationSetting = dataclasses.field(metadata={"static": True})
    input_axes: Shape = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "This weight's input is quantized too, so run its model through "
            "`jaxquant.quantized(fn)`. Its floats are in `.values`."
        )

    __array__ = __jax_array__ = __getitem__ = __matmul__ = __rmatmul__ = _refuse
