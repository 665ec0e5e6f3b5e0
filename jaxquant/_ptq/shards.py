"""For parameters that are sharded, perhaps over several processes.

The model runs where it lies. Each process then fits one whole matrix at a time, all to the same
inputs and so with the same result, and keeps its own shards of that.
"""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxquant._ops.moves.partition_specs import partition_specs
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray

T = TypeVar("T")


def sharding_of(x: Any) -> NamedSharding | None:
    """None unless `x` lies on a mesh."""
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


@contextmanager
def without_mesh() -> Iterator[None]:
    """Under the caller's `jax.set_mesh`, every device would repeat the work on a whole matrix."""
    with ExitStack() as stack:
        with suppress(ValueError):  # Under `jit`, where the compiler places the work.
            stack.enter_context(jax.set_mesh(None))
        yield


def automatic(x: Any) -> Any:
    """The same shards, in a type that any slice or reshape accepts."""
    if not (sharding := sharding_of(x)):
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, sharding.update(mesh=mesh))


@without_mesh()
def gathered(tree: T) -> T:
    """With each array that lies on a mesh whole, in this process's memory."""

    def whole(x: Any) -> Any:
        if not sharding_of(x):
            return x
        # NumPy's copy stays with the array that it was made from.
        own = jax.device_put(x, x.sharding, may_alias=False)
        return np.asarray(own) if x.is_fully_addressable else process_allgather(own, tiled=True)

    return jax.tree.map(whole, tree)


def scattered(tree: T, like: Any) -> T:
    """Cut in any way among the devices of `like`, to wait there."""
    if not (sharding := sharding_of(like)):
        return tree
    mesh = Mesh(sharding.mesh.devices.ravel(), "all")

    def scatter(x: jax.Array) -> jax.Array:
        axes = [axis for axis, length in enumerate(x.shape) if length % mesh.size == 0]
        return _placed(x, NamedSharding(mesh, jax.P(*[None] * axes[0], "all") if axes else jax.P()))

    return jax.tree.map(scatter, tree)


def sharded_like(q: QArray, like: Any) -> QArray:
    """An axis stays whole if its shards would cut the blocks, the bytes or a rotation."""
    if not (sharding := sharding_of(like)) or isinstance(q.data, jax.core.Tracer):
        return q
    kept: list[Any] = []
    for names in sharding.spec:
        kept.append(None)
        with suppress(DeclinedError):
            partition_specs(q, sharding.update(spec=jax.P(*kept[:-1], names)))
            kept[-1] = names
    return jax.tree.map(_placed, q, partition_specs(q, sharding.update(spec=jax.P(*kept))))


def _placed(x: Any, sharding: NamedSharding) -> jax.Array:
    if sharding_of(x):
        return jax.device_put(x, sharding)
    # `device_put` would gather every process's copy, to compare them.
    whole = np.asarray(x)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: whole[index].copy())


def spans_processes(tree: Any) -> bool:
    return any(sharding_of(x) and not x.is_fully_addressable for x in jax.tree.leaves(tree))


@without_mesh()
def from_all_processes(own: list[T]) -> list[T]:
    """A callback runs only in the process of its device, and the others must learn what it saw."""
    data = np.frombuffer(pickle.dumps(own), np.uint8)
    # A power of two, since each length is compiled anew. A pickle ignores what follows it.
    length = 1 << int(process_allgather(np.int32(len(data).bit_length())).max())
    lists = process_allgather(np.pad(data, (0, length - len(data))))
    return [item for each in lists for item in pickle.loads(each)]
