"""A `QArray` whose columns are stored in another order, as under GPTQ's activation order."""

import dataclasses

import jax

from jaxquant._types.qarray import QArray
from jaxquant._types.transformed import TransformedQArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PermutedQArray(TransformedQArray):
    """What `q.permuted(positions)` gives. Its groups are runs of the stored columns."""

    # Stored column j is the array's column `sources[..., j]`. It has the rank of the other leaves.
    sources: jax.Array

    _transform = "stored in another order"
    _remedy = "Dequantize it, or use `.unpermuted` and `.sources`."

    @property
    def unpermuted(self) -> QArray:
        """The array with its columns as they are stored."""
        return QArray(self.data, self.scale, self.zero_point, self.tensor_scale, self._layout)

    _untransformed = unpermuted

    @property
    def _per_column(self) -> jax.Array:
        return self.sources

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, permuted)"


def with_sources(q: QArray, sources: jax.Array) -> PermutedQArray:
    return PermutedQArray(q.data, q.scale, q.zero_point, q.tensor_scale, q._layout, sources)
