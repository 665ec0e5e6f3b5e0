"""Stand-ins for the subclasses of `QArray` that release be8ddaf stored. Each builds a `QArray`.

Pickled tree structures and exported programs name them too, so they are pytree nodes as they were.
"""

from typing import Any

import jax

from jaxquant._types.qarray import QArray


def _build(_: type, **fields: Any) -> QArray:
    q = object.__new__(QArray)
    if fields:  # JAX passes them here, and `pickle` sets them afterwards.
        q.__setstate__(fields)
    return q


def _stand_in(name: str, leaves: list[str], static: list[str]) -> type:
    leaves = ["data", "scale", "zero_point", "tensor_scale", *leaves]
    stand_in = type(name, (), {"__new__": _build})
    return jax.tree_util.register_dataclass(stand_in, leaves, ["_layout", *static])


_RANGE = ["input_low", "input_high"]
PermutedQArray = _stand_in("PermutedQArray", ["sources"], [])
QArrayWithActivations = _stand_in("QArrayWithActivations", _RANGE, ["activations"])
RotatedQArray = _stand_in("RotatedQArray", [*_RANGE, "smoothing"], ["activations", "block"])
