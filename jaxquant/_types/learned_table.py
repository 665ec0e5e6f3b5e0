"""Old names."""

from jaxquant._types.qarray import with_learned_table
from jaxquant._types.transformed import kind

__all__ = ["QArrayWithLearnedTable", "with_learned_table"]

QArrayWithLearnedTable = kind("QArrayWithLearnedTable", lambda q: q._learned)
