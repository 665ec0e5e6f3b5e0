"""The kernels see several axes as one, along which each group is a run of neighbours."""

import math

from jaxquant._backends.backend import NoKernelError
from jaxquant._types.groups import Extents, Shape


def run_length(groups: Shape, shape: Shape, extents: Extents) -> int:
    """How many neighbours of a flattened `shape` share an entry of a parameter, shaped `groups`."""
    varying = [axis for axis, count in enumerate(groups) if count > 1]
    if not varying:
        return math.prod(shape)
    last = varying[-1]
    block = 1 if groups[last] == shape[last] else extents[last]
    assert block is not None
    is_ragged = shape[last] % block and math.prod(shape[:last]) > 1
    if groups[:last] != shape[:last] or is_ragged:
        raise NoKernelError("its groups are no equal runs of neighbours")
    return block * math.prod(shape[last + 1 :])
