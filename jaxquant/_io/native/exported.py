"""Lets `jax.export` serialize a program whose arguments or results are this package's pytrees."""

import json

import jax

from jaxquant._io.native.settings import decoded, encoded
from jaxquant._io.native.subclasses import PermutedQArray, QArrayWithActivations, RotatedQArray
from jaxquant._ops.calibrate.running_range import RunningRange
from jaxquant._types.params import QParams
from jaxquant._types.qarray import KeyedQArray, QArray

_QARRAYS = QArray, KeyedQArray, PermutedQArray, QArrayWithActivations, RotatedQArray

for _type in *_QARRAYS, QParams, RunningRange:
    jax.export.register_pytree_node_serialization(
        _type,
        serialized_name=f"jaxquant.{_type.__name__}",
        serialize_auxdata=lambda static: json.dumps(encoded(static)).encode(),
        deserialize_auxdata=lambda stored: decoded(json.loads(stored)),
    )
