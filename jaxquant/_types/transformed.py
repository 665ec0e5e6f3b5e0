"""What the `QArray`s share whose stored columns are not their own."""

from typing import ClassVar

import jax

from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray


class TransformedQArray(QArray):
    """A transform along the last stored axis leads from the stored matrix to the array's values."""

    _transform: ClassVar[str]  # What is done to the columns, for messages.
    _remedy: ClassVar[str] = "Dequantize it."

    @property
    def _own_axes(self) -> int:
        return max(super()._own_axes, 1)

    @property
    def _untransformed(self) -> QArray:
        raise NotImplementedError

    @property
    def _per_column(self) -> jax.Array:
        """The transform's own leaf, which has the rank of the others."""
        raise NotImplementedError


def untransformed(q: QArray) -> QArray:
    """The array as it is stored."""
    return q._untransformed if isinstance(q, TransformedQArray) else q


def check_untransformed(q: QArray) -> None:
    if isinstance(q, TransformedQArray):
        raise DeclinedError(
            f"The columns of {q} are {q._transform}, which this operation cannot keep. {q._remedy}"
        )
