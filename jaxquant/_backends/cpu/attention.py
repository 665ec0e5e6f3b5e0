"""The attributes that ffi/handlers/attention.cc reads."""

import numpy as np

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.cpu.attributes import Attributes, _row
from jaxquant._backends.plans.attention import AttentionPlan
from jaxquant._backends.plans.stored import Stored
from jaxquant._types.formats import Codebook, Trellis, codebook_edges, is_packed
from jaxquant._types.groups import align_extents

_MOST_INDEXED_AXES = 4


def attention(plan: AttentionPlan) -> Attributes:
    axes = plan.axes
    window = [np.iinfo(np.int32).max if end is None else end for end in plan.window]
    return {
        **{f"{name}_axes": letters for name, letters in axes._asdict().items()},
        "residual_axes": axes.residual,
        **_cache("key", plan.key, axes.key, "d"),
        **_cache("value", plan.value, axes.value, "e"),
        "window": np.array(window, np.int32),
        "scale_cap_fill": np.array([plan.scale, plan.soft_cap or 0, plan.fill], np.float32),
    }


def _cache(name: str, stored: Stored, letters: str, depth: str) -> Attributes:
    format = stored.format
    if isinstance(format, Trellis):
        raise NoKernelError(f"the {name}s have trellis codes")
    if is_packed(format) and letters[-1] not in ("s", depth):
        raise NoKernelError(f"the {name}s are packed along neither their depth nor their positions")
    if letters.count("#") > _MOST_INDEXED_AXES:
        raise NoKernelError(f"the {name}s are indexed along over {_MOST_INDEXED_AXES} axes")
    blocks = dict(zip(letters, align_extents(stored.extents, len(letters)), strict=True))
    layout = [stored.padding, blocks["s"] or 1, blocks[depth] or 1]
    described = {f"{name}_layout": np.append(_row(format), layout)}
    if isinstance(format, Codebook):
        described[f"{name}_entries"] = np.array(format.values, np.float32)
        described[f"{name}_edges"] = codebook_edges(format)
    return described
