"""Batches of calibration data, as pytrees that `jax.jit` takes whatever else they hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.paths import leaves_with_keys
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._interpret.call import is_array
from jaxquant._ptq.masks import Masked, Masks
from jaxquant._ptq.trees import leaves_with_paths

_ARRAY = object()


class _Form:
    """All of a batch but its arrays. The rest need not be hashable."""

    def __init__(self, arguments: Sequence[Any], leaves: Sequence[Any]) -> None:
        self.others = [_ARRAY if is_array(leaf) else leaf for leaf in leaves]
        self.tree = with_leaves_and_ties(arguments, self.others)
        self._keys = tuple(keys for keys, _ in leaves_with_keys(arguments))

    def __hash__(self) -> int:
        return hash(self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and (self._keys, self.others) == (other._keys, other.others)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    arrays: list[Any]
    form: _Form = dataclasses.field(metadata={"static": True})
    mask: Masks | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those that follow the parameters."""
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is _ARRAY else leaf for leaf in self.form.others]
        return with_leaves_and_ties(self.form.tree, leaves)


def check_data(data: Any) -> None:
    if isinstance(data, jax.Array | np.ndarray | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"`data` must be an iterable of tuples of arguments, such as `[(x,)]`, but is a "
            f"{type(data).__name__}."
        )


def as_batches(data: Iterable[Any], example_args: tuple[Any, ...]) -> Iterator[Batch]:
    batch = None
    for batch in data:
        own, mask = (
            (batch.arguments, Masks(batch.mask.copy()))
            if isinstance(batch, Masked)
            else (batch, None)
        )
        arguments = _as_arguments(own, example_args)
        leaves = [leaf for _, leaf in leaves_with_paths(arguments)]
        # Batches are held for a while, and a loader may fill the same host arrays again.
        arrays = [x.copy() if isinstance(x, np.ndarray) else x for x in filter(is_array, leaves)]
        yield Batch(arrays, _Form(arguments, leaves), mask)
    if batch is None:
        raise ValueError("`data` is empty, but must hold at least one batch.")


def as_batch(args: tuple[Any, ...]) -> Batch:
    """From the arguments that follow the parameters, or from one `Masked` that holds them."""
    if len(args) != 1 or not isinstance(args[0], Masked):
        return next(as_batches([args], args))
    own = args[0].arguments
    return next(as_batches(args, tuple(own) if isinstance(own, tuple | list) else (own,)))


def _as_arguments(batch: Any, example_args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Data loaders give lists for tuples, and a lone argument as it is."""
    is_lone = len(example_args) == 1 and isinstance(batch, list) and type(example_args[0]) is list
    arguments = tuple(batch) if isinstance(batch, tuple | list) and not is_lone else (batch,)
    if len(arguments) != len(example_args):
        raise ValueError(
            f"Each batch of `data` must hold as many arguments as `example_args`, which is "
            f"{len(example_args)}, but one holds {len(arguments)}. Keyword inputs count as one: a "
            f"dict at the end."
        )
    return arguments
