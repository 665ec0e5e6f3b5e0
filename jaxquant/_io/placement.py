"""Chooses each tensor's devices, and reads to each device the part that it holds."""

import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxquant._arguments.paths import listed
from jaxquant._io.deferred import Deferred
from jaxquant._io.native.arrays import on_device
from jaxquant._ops.moves.partition_specs import partition_specs
from jaxquant._types.groups import Shape


def shardings_by_name(shardings: Any, shapes: Mapping[str, Shape]) -> dict[str, Sharding | None]:
    if isinstance(shardings, Mapping):
        chosen: dict[str, Any] = {}
        for pattern, sharding in shardings.items():
            names = [name for name in shapes if name == pattern or fnmatchcase(name, str(pattern))]
            if not names:
                raise ValueError(
                    f"The pattern {pattern!r} of `shardings` matches no tensor. Their names are "
                    f"{listed(shapes)}."
                )
            chosen = dict.fromkeys(names, sharding) | chosen
    elif callable(shardings):
        chosen = {name: shardings(name, shape) for name, shape in shapes.items()}
    else:
        chosen = dict.fromkeys(shapes, shardings)
    return {name: _checked(name, shapes[name], sharding) for name, sharding in chosen.items()}


def _checked(name: str, shape: Shape, sharding: Any) -> Sharding | None:
    if isinstance(sharding, PartitionSpec):
        if (mesh := jax.sharding.get_mesh()).empty:
            raise ValueError(
                f"`shardings` gives {sharding} for {name!r}, but there is no mesh. Use a "
                f"NamedSharding, or call `load_checkpoint` under `jax.set_mesh`."
            )
        sharding = NamedSharding(mesh, sharding)
    if sharding is None:
        return None
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"`shardings` must give a Sharding, a PartitionSpec or None, but gives {sharding!r} "
            f"for {name!r}."
        )
    try:
        sharding.shard_shape(shape)
    # A spec with too many axes gives one of the first two, by the version of JAX.
    except (AssertionError, IndexError, ValueError) as error:
        raise ValueError(
            f"`shardings` gives {getattr(sharding, 'spec', sharding)} for {name!r}, which does "
            f"not divide its shape {shape}."
        ) from error
    return sharding


def place(name: str, tensor: Any, sharding: Sharding | None) -> Any:
    """`tensor`, with its `Deferred` leaves read onto their devices."""
    # A lookup under `jit` gives a constant like any other.
    with jax.ensure_compile_time_eval():
        if sharding is None:
            return jax.tree.map(_whole, tensor)
        if not isinstance(sharding, NamedSharding) and sharding.is_fully_replicated:
            return jax.tree.map(lambda leaf: _sharded(leaf, sharding), tensor)
        return jax.tree.map(_sharded, tensor, partition_specs({name: tensor}, sharding)[name])


def _whole(leaf: Any) -> Any:
    return on_device(leaf.part()) if isinstance(leaf, Deferred) else leaf


def _sharded(leaf: Any, sharding: Sharding) -> jax.Array | np.ndarray:
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        return _whole(leaf)
    if not isinstance(leaf, Deferred):
        return jax.device_put(leaf, sharding)

    # Devices that hold the same part take their turns together, so it is read once.
    @functools.lru_cache(maxsize=1)
    def read(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
        return leaf.part(tuple(slice(*ends) for ends in bounds))

    indices = sharding.addressable_devices_indices_map(leaf.shape)
    bounds = {
        device: tuple(item.indices(n)[:2] for item, n in zip(index or (), leaf.shape, strict=True))
        for device, index in indices.items()
    }
    parts = [jax.device_put(read(bounds[d]), d) for d in sorted(bounds, key=bounds.__getitem__)]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts, dtype=leaf.dtype)
