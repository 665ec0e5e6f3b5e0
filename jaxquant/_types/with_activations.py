"""Old names."""

from jaxquant._types.qarray import with_activations, without_activations
from jaxquant._types.transformed import kind

__all__ = ["QArrayWithActivations", "with_activations", "without_activations"]

QArrayWithActivations = kind(
    "QArrayWithActivations",
    lambda q: q._input.activations is not None,
    "input_low input_high",
    "activations",
)
