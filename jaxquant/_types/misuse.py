"""Refuses a `QArray` that JAX builds from leaves which it has summed, or mapped along a wrong axis.

JAX treats each leaf as an array of its own, and tells a pytree nothing of what it did. The leaves
look valid afterwards, so only the functions that are building the `QArray` can show it.
"""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

_REDUCTIONS = {"psum", "pmean", "pmax", "pmin", "psum_scatter"}


def check_rebuilt(q: Any, builder: FrameType | None) -> None:
    """`builder` is the frame that is building `q`."""
    for frame in _frames_of_jax(builder):
        name = frame.f_code.co_name
        if name in _REDUCTIONS and _holds_codes(q.data):
            raise TypeError(
                f"`jax.lax.{name}` would combine the codes of a QArray, and its scales apart from "
                f"them. Dequantize it first, or run the function through `jaxquant.quantized`."
            )
        if name == "vmap_f":
            if _holds_codes(q.data):
                _check_mapped_axis(q.data, q._unmappable_axes, frame.f_locals)
            return


def _frames_of_jax(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and frame.f_globals.get("__name__", "").startswith("jax."):
        yield frame
        frame = frame.f_back


def _holds_codes(data: Any) -> bool:
    """Tree utilities put anything in the leaves, and so does a gradient."""
    return isinstance(data, jax.Array) and jax.dtypes.issubdtype(data.dtype, np.integer)


def _check_mapped_axis(data: jax.Array, own_axes: int, vmap: dict[str, Any]) -> None:
    """`vmap` holds the variables of that function, as it builds its arguments or its results."""
    whole: Any
    if "out_flat" in vmap:
        if not any(jax.tree.leaves(vmap["out_axes"])):
            return
        tree = vmap["out_tree"]
        axes = jax.api_util.flatten_axes(
            "out_axes", tree() if callable(tree) else tree, vmap["out_axes"]
        )
        name, whole, pairs = "out_axes", data, zip(vmap["out_flat"], axes, strict=True)
    else:
        name, whole = "in_axes", getattr(data, "val", None)
        pairs = zip(vmap.get("args_flat", ()), vmap.get("in_axes_flat", ()), strict=False)
    for leaf, axis in pairs:
        if leaf is not whole or not isinstance(axis, int):
            continue
        if axis % leaf.ndim >= max(leaf.ndim - own_axes, 1):
            raise ValueError(
                f"`{name}` holds {axis} for a QArray of {leaf.ndim} axes, whose last {own_axes} "
                f"are packed, cut into blocks or stored in another order. Map an axis before "
                f"those, or put `jax.vmap` inside `jaxquant.quantized`."
            )
