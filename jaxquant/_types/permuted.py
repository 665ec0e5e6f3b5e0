"""Old names."""

from jaxquant._types.qarray import with_sources
from jaxquant._types.transformed import kind

__all__ = ["PermutedQArray", "with_sources"]

PermutedQArray = kind("PermutedQArray", lambda q: q._input.permuted, "sources")
