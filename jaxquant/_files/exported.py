"""Lets `jax.export` serialize a program whose arguments or results are this package's pytrees."""

import json
from typing import Any

import jax
import numpy as np

from jaxquant._calibrate.running_range import RunningRange
from jaxquant._files.qarrays import describe_scheme, scheme_from
from jaxquant._types.layout import Layout
from jaxquant._types.names import DTYPES
from jaxquant._types.params import QParams
from jaxquant._types.permuted import PermutedQArray
from jaxquant._types.qarray import QArray
from jaxquant._types.rotated import RotatedQArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.with_activations import QArrayWithActivations


def _encoded(value: Any) -> Any:
    match value:
        case Layout():
            return {"layout": _encoded(tuple(value))}
        case Scheme():
            return {"scheme": describe_scheme(value), "batch_dims": value.batch_dims}
        case np.dtype():
            return {"dtype": value.name}
        case tuple():
            return [*map(_encoded, value)]
    return value


def _decoded(node: Any) -> Any:
    match node:
        case {"layout": fields}:
            return Layout(*_decoded(fields))
        case {"scheme": scheme, "batch_dims": batch_dims}:
            return scheme_from(scheme, batch_dims)
        case {"dtype": name}:
            return DTYPES[name]
        case list():
            return tuple(map(_decoded, node))
    return node


for _type in QArray, PermutedQArray, QArrayWithActivations, RotatedQArray, QParams, RunningRange:
    jax.export.register_pytree_node_serialization(
        _type,
        serialized_name=f"jaxquant.{_type.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encoded(static)).encode(),
        deserialize_auxdata=lambda stored: _decoded(json.loads(stored)),
    )
