"""Weights that spread the outliers of their inputs."""

import dataclasses

import jax

from jaxquant._types.transformed import TransformedQArray
from jaxquant._types.with_activations import QArrayWithActivations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RotatedQArray(TransformedQArray, QArrayWithActivations):
    """What `quantize_model(spread_outliers=True)` makes.

    It stands for W, but holds `(W * smoothing) @ H`, which is to meet `(x / smoothing) @ H`.
    H is orthonormal, and has Hadamard matrices of `block` columns on its diagonal.
    """

    smoothing: jax.Array
    block: int = dataclasses.field(metadata={"static": True})

    _transform = "smoothed and rotated"

    @property
    def _untransformed(self) -> QArrayWithActivations:
        fields = dataclasses.fields(QArrayWithActivations)
        return QArrayWithActivations(**{field.name: getattr(self, field.name) for field in fields})

    @property
    def _per_column(self) -> jax.Array:
        return self.smoothing

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, rotated)"


def with_rotation(q: QArrayWithActivations, smoothing: jax.Array, block: int) -> RotatedQArray:
    return RotatedQArray(**vars(q), smoothing=smoothing, block=block)
