"""A function and its parameters, as `quantize_model` and `compare` see them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.nodes import is_checkpoint
from jaxquant._arguments.paths import is_quantized, listed
from jaxquant._arguments.ties import identity, with_leaves_and_ties
from jaxquant._interpret.call import Call, is_array, is_matrix
from jaxquant._interpret.foreign import refuse_foreign_models
from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Handler, Use
from jaxquant._interpret.labels import Labels
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.batches import Batch, as_batches
from jaxquant._ptq.masks import Masks
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._ptq.padding import with_outputs
from jaxquant._ptq.shards import from_all_processes, sharding_of, spans_processes
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._types.qarray import QArray


class Model:
    """The key of a leaf is its position in `params`. Tied ones all have that of the first.

    If it `is_lazy`, as for a `Checkpoint`, its leaves are shapes, and only `read` gives values.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        example_args: tuple[Any, ...],
        may_be_lazy: bool = False,
    ) -> None:
        refuse_foreign_models([fn])
        self._source = params
        self.is_lazy = may_be_lazy and is_checkpoint(params)
        params = dict(params.shapes) if self.is_lazy else params
        self.fn, self._params, self.example_args = fn, params, example_args
        self.call = Call(fn, params, *example_args)
        self.leaves = leaves_with_paths(params)
        _check_has_arrays([x for _, x in self.leaves])
        self.spans_processes = spans_processes((self.leaves, example_args))
        first: dict[Any, int] = {}
        self.keys = [first.setdefault(identity(x), i) for i, (_, x) in enumerate(self.leaves)]
        # The same by position in the call, where the function's own leaves come first.
        self.keys_in_call = dict(enumerate(self.keys, sum(keys[0] == 0 for keys in self.call.keys)))
        leaves = {key: self.array(key) for key in self.keys}
        self.arrays = {key: x for key, x in leaves.items() if is_array(x) and not is_quantized(x)}
        self.matrices = {key: x for key, x in self.arrays.items() if is_matrix(x) and x.size}
        self.packed = {key: x for key, x in leaves.items() if is_quantized(x)}

    def array(self, key: int) -> Any:
        return self.leaves[key][1]

    def read(self, key: int) -> Any:
        if not self.is_lazy:
            return self.array(key)
        x = self._source[self.leaves[key][0]]
        if is_quantized(x) or sharding_of(x):
            raise ValueError(
                f"A checkpoint is read a tensor at a time only if it holds plain floats, but "
                f"{self.path(key)!r} is quantized or sharded. Pass `dict(params)`."
            )
        return x

    def read_all_but(self, keys: Container[int]) -> dict[int, Any]:
        return {key: self.read(key) for key in self.arrays if key not in keys}

    def contents(self) -> Iterator[Any]:
        """All that decides what the model computes."""
        closed = self.call.trace().jaxpr
        yield str(closed), closed.consts, self.call.leaves[: min(self.keys_in_call)]
        yield from ((self.path(key), self.read(key)) for key in self.keys)

    def _with_mask(self, batch: Batch) -> Batch:
        """The keyword `attention_mask` serves as one, if it is 0 for padding."""
        has_keywords = getattr(self.fn, "func", None) is with_keywords
        last = batch.arguments[-1] if has_keywords and batch.mask is None else None
        mask: Any = last.get("attention_mask") if isinstance(last, Mapping) else None
        is_mask = is_array(mask) and mask.dtype.kind in "biu"
        batch = dataclasses.replace(batch, mask=Masks(mask)) if is_mask else batch
        if batch.mask is None:
            return batch
        leaves = {} if self.is_lazy else self.arrays | self.packed
        return dataclasses.replace(batch, mask=self._masks(leaves, batch))

    @cached_property
    def _masks(self) -> Callable[[dict[int, Any], Batch], Masks]:
        def masks(leaves: dict[int, Any], batch: Batch) -> Masks:
            assert batch.mask is not None
            if self.is_lazy:  # The weights do not decide which outputs are padding.
                leaves = {key: jnp.ones_like(x) for key, x in self.arrays.items()}
            return with_outputs(batch.mask, partial(self.run, leaves, batch), leaves)

        return jax.jit(masks)

    def path(self, key: int) -> str:
        return self.leaves[key][0] or "params"

    def tree(self, new: Mapping[int, Any]) -> Any:
        """`params`, with `new` for some leaves."""
        leaves = [new.get(key, x) for key, (_, x) in zip(self.keys, self.leaves, strict=True)]
        return with_leaves_and_ties(self._params, leaves)

    def batches(self, data: Iterable[Any]) -> Iterator[Batch]:
        for batch in as_batches(data, self.example_args):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((batch, self._params))):
                raise TypeError(
                    "`data` must be run, so it cannot be used under `jit` or `eval_shape`."
                )
            yield self._with_mask(batch)

    def run(
        self,
        new: Mapping[int, Any],
        batch: Batch,
        handler: Handler | None = None,
        labels: Mapping[int, Labels] | None = None,
    ) -> Any:
        """The model's result with `new` for some leaves, by default as under `quantized`."""
        call = Call(self.fn, self.tree(new), *batch.arguments)
        return call.run(handler or Fused(), self._by_position(labels or {}))

    def seen_by_all(self, seen: list[Any]) -> list[Any]:
        """What callbacks in the model saw, here and in any other processes that share it."""
        return from_all_processes(seen) if self.spans_processes else seen

    def uses(self, new: Mapping[int, Any], handler: Handler | None = None) -> dict[int, list[Use]]:
        """What the model would do with these `QArray`s in place of its own leaves."""
        leaves, found = dict(enumerate(self.call.leaves)), defaultdict(list)
        call = self.call.with_leaves((leaves | self._by_position(new)).values())
        for use in call.uses(handler or Fused()):
            if (key := self.keys_in_call.get(use.leaf.position, -1)) in new:
                found[key].append(use)
        return dict(sorted(found.items()))

    @cached_property
    def matrix_uses(self) -> dict[int, list[Use]]:
        """What the model would do with each of its matrices, if they were all quantized."""
        return self.uses({key: _int8.eval_shape(x) for key, x in self.matrices.items()})

    def check_finite(self, keys: Iterable[int]) -> None:
        if broken := [self.path(key) for key in keys if not is_all_finite(self.read(key))]:
            raise ValueError(
                f"The weights at {listed(broken)} hold NaN or ±inf. Repair them, or leave them "
                f"alone with a rule of None in `weights`."
            )

    def _by_position(self, by_key: Mapping[int, Any]) -> dict[int, Any]:
        return {i: by_key[key] for i, key in self.keys_in_call.items() if key in by_key}


def with_keywords(fn: Callable[..., Any], *args: Any) -> Any:
    """Lets a dict of keywords go as the last positional argument."""
    if not isinstance(args[-1], Mapping):
        raise TypeError(
            f"The example has keyword inputs, so each batch of `data` must end in a dict of them, "
            f"as in `(tokens, {{'attention_mask': mask}})`, and not in a "
            f"{type(args[-1]).__name__}."
        )
    return fn(*args[:-1], **args[-1])


@jax.jit
def _int8(x: jax.Array) -> QArray:
    """With one scale, it survives every reshape and slice."""
    return quantize(x, "int8")


def _check_has_arrays(leaves: list[Any]) -> None:
    if not any(map(is_array, leaves)):
        refuse_foreign_models(leaves)
        raise TypeError(
            f"`params` must be a pytree of arrays, but the types of its leaves are "
            f"{listed(dict.fromkeys(type(x).__name__ for x in leaves))}. Pass the model's arrays, "
            f"as in a dict or a list, and a function `fn` that takes them."
        )
