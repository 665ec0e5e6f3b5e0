"""A `QArray` whose columns are stored in another order, as under GPTQ's activation order."""

import dataclasses

import jax

from jaxquant._types.qarray import QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PermutedQArray(QArray):
    """What `q.permuted(positions)` gives. Its groups are runs of the stored columns."""

    # Stored column j is the array's column `sources[..., j]`. It has the rank of the other leaves.
    sources: jax.Array

    @property
    def unpermuted(self) -> QArray:
        """The array with its columns as they are stored."""
        return QArray(self.data, self.scale, self.zero_point, self.tensor_scale, self._layout)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, permuted)"


def with_sources(q: QArray, sources: jax.Array) -> PermutedQArray:
    return PermutedQArray(q.data, q.scale, q.zero_point, q.tensor_scale, q._layout, sources)


def check_not_permuted(q: QArray) -> None:
    if isinstance(q, PermutedQArray):
        raise ValueError(
            f"The columns of {q} are stored in another order, which this operation cannot keep. "
            f"Dequantize it, or use `.unpermuted` and `.sources`."
        )
