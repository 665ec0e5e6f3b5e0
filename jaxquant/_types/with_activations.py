"""Weights that know how their inputs are quantized."""

import dataclasses
from typing import Any

import jax

from jaxquant._types.formats import Codebook, FloatFormat
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArrayWithActivations(QArray):
    """What `quantize_model(activations=...)` makes."""

    # As `activations=` takes it.
    activations: Scheme | str | FloatFormat | Codebook = dataclasses.field(
        metadata={"static": True}
    )
    # A static range of the inputs. Like parameters, these follow the codes through each move.
    input_low: jax.Array | None = None
    input_high: jax.Array | None = None

    def __repr__(self) -> str:
        kind = "activations" if self.input_low is None else "static activations"
        return f"{super().__repr__()[:-1]}, {kind}={self.activations!r})"


def with_activations(
    q: QArray, activations: Scheme | str | FloatFormat | Codebook, low: Any = None, high: Any = None
) -> QArrayWithActivations:
    fields = {**vars(q), "activations": activations, "input_low": low, "input_high": high}
    return (type(q) if isinstance(q, QArrayWithActivations) else QArrayWithActivations)(**fields)


def without_activations(q: QArray) -> QArray:
    """A rotated array keeps them, as its other fields are part of its values."""
    if type(q) is not QArrayWithActivations:
        return q
    return QArray(q.data, q.scale, q.zero_point, q.tensor_scale, q._layout)
