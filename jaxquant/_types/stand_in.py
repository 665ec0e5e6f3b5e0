"""What the nodes that take a weight's place under `quantized` have in common."""

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from jaxquant._types.groups import Shape


class StandIn:
    """It has the shape and the dtype of its `base`, a `QArray` or floats, but is no array."""

    _REFUSAL: ClassVar[str]
    __array_ufunc__ = None

    if TYPE_CHECKING:

        @property
        def base(self) -> Any: ...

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

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._REFUSAL)

    def __matmul__(self, other: Any) -> Any:
        self._refuse()

    def __rmatmul__(self, other: Any) -> Any:
        self._refuse()

    __array__ = __getitem__ = _refuse
