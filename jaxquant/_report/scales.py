"""The `scales` of `analyze`, sorted out by scheme and by path."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxquant._arguments.paths import listed
from jaxquant._ptq.scales import scales_with_paths


def scales_by_scheme(
    scales: Any, names: list[str], is_one_scheme: bool, is_one_array: bool
) -> dict[str, dict[str, Any]]:
    """For the name of each scheme, the parameters that are given at each path."""
    if is_one_scheme or scales is None:
        scales = dict.fromkeys(names, scales)
    if not isinstance(scales, Mapping) or not set(map(str, scales)) <= set(names):
        found = f"has {listed(scales)}" if isinstance(scales, Mapping) else "is no dict"
        raise ValueError(
            f"With a list or dict of schemes, `scales` must be a dict by their names, "
            f"{listed(names)}, but it {found}."
        )
    given: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name, own in scales.items():
        given[str(name)] = {"": own} if is_one_array else dict(scales_with_paths(own))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given[str(name)])):
            raise TypeError(
                "`scales` is traced, but is read on the host. Call this outside `jax.jit`."
            )
    return given
