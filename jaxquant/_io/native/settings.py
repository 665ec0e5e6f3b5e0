"""The static fields of this package's pytrees, as JSON."""

import dataclasses
import zlib
from typing import Any

import jax
import numpy as np

from jaxquant._io.native.qarrays import describe_scheme, scheme_from
from jaxquant._ops.calibrate.running_range import RunningRange
from jaxquant._training.amax_history import AmaxHistory
from jaxquant._training.learned.quantizer import Quantizer
from jaxquant._training.moment import Moment
from jaxquant._types.adapter import Adapted, Base
from jaxquant._types.formats import Codebook, FloatFormat
from jaxquant._types.frozen import is_readable
from jaxquant._types.layout import Layout
from jaxquant._types.names import DTYPES
from jaxquant._types.qarray import QArray, stored_params
from jaxquant._types.scheme import Scheme


def has_settings(node: Any) -> bool:
    """Whether its leaves mean nothing without its static fields."""
    return isinstance(node, Adapted | AmaxHistory | Moment | Quantizer | RunningRange)


def settings_of(node: Any) -> dict[str, Any]:
    if isinstance(node, Adapted):
        return {"scale": node.scale}
    names = [field.name for field in dataclasses.fields(node) if field.metadata.get("static")]
    # A tie names a place, which may be another in the tree that is loaded.
    return {name: getattr(node, name) for name in names if name != "tie"}


def base_checksum(base: Base) -> int | None:
    """None if this process does not have the bits."""
    parts = (base.data, stored_params(base)) if isinstance(base, QArray) else base
    leaves, checksum = jax.tree.leaves(parts), 0
    if not all(map(is_readable, leaves)):
        return None
    for leaf in leaves:
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def encoded(value: Any) -> Any:
    match value:
        case Layout():
            return {"layout": encoded(tuple(value))}
        case Scheme():
            return {"scheme": describe_scheme(value), "batch_dims": value.batch_dims}
        case FloatFormat() | Codebook():
            return {"format": describe_scheme(Scheme(value))}
        case np.dtype():
            return {"dtype": value.name}
        case tuple():
            return [*map(encoded, value)]
    return value


def decoded(node: Any) -> Any:
    match node:
        case {"layout": fields}:
            return Layout(*decoded(fields))
        case {"scheme": scheme, "batch_dims": batch_dims}:
            return scheme_from(scheme, batch_dims)
        case {"format": scheme}:
            return scheme_from(scheme).format
        case {"dtype": name}:
            return DTYPES[name]
        case list():
            return tuple(map(decoded, node))
    return node
