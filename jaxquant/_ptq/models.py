"""A function and its parameters, as the methods of `quantize_model` see them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.paths import is_quantized, listed
from jaxquant._arguments.ties import identity, with_leaves_and_ties
from jaxquant._interpret.flow import Flows
from jaxquant._interpret.interpreter import Interpreter, Settings, Use
from jaxquant._interpret.tracing import ARRAYS, Call
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.losses import float_outputs
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._ptq.rules import Rule, winning_rules
from jaxquant._ptq.shards import from_all_processes, spans_processes
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.qarray import QArray


class Model:
    """A model's leaves go by their position. Tied ones all go by that of the first."""

    def __init__(self, fn: Callable[..., Any], params: Any, example_args: tuple[Any, ...]) -> None:
        self._fn, self._params, self._example_args = fn, params, example_args
        self._call = Call(fn, params, *example_args)
        self.leaves = leaves_with_paths(params)
        _check_has_arrays([x for _, x in self.leaves])
        self._spans_processes = spans_processes((self.leaves, example_args))
        first: dict[Any, int] = {}
        self._keys = [first.setdefault(identity(x), i) for i, (_, x) in enumerate(self.leaves)]
        self._start = sum(keys[0] == 0 for keys in self._call.keys)

    @property
    def keys(self) -> list[int]:
        return list(dict.fromkeys(self._keys))

    @property
    def array_keys(self) -> list[int]:
        return [key for key in self.keys if isinstance(self.array(key), jax.Array | np.ndarray)]

    def array(self, key: int) -> Any:
        return self.leaves[key][1]

    def dtype(self, key: int) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.array(key).dtype))

    def path(self, key: int) -> str:
        return self.leaves[key][0]

    def batches(self, data: Iterable[Any]) -> Iterator[Sequence[Any]]:
        """Each as the arguments that follow the parameters."""
        batch = None
        for batch in data:
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((batch, self._params))):
                raise TypeError(
                    "`data` must be run, so it cannot be used under `jit` or `eval_shape`."
                )
            yield _copied(_as_arguments(batch, self._example_args))
        if batch is None:
            raise ValueError("`data` is empty, but must hold at least one batch.")

    def seen_by_all(self, seen: list[Any]) -> list[Any]:
        """What callbacks in the model saw, here and in any other processes that share it."""
        return from_all_processes(seen) if self._spans_processes else seen

    def arrays_and_form(self, batch: Sequence[Any]) -> tuple[list[Any], Any]:
        """A batch's arrays, and what tells whether another can share its compilation."""
        call = Call(_nothing, *batch)
        return call.arrays, (call.statics, [(x.shape, x.dtype) for x in call.arrays])

    def arguments(self, batch: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """The batch with these arrays, such as tracers, for its own."""
        call = Call(_nothing, *batch).with_arrays(arrays)
        return with_leaves_and_ties(call.tree, call.leaves)[1]

    def call(self, new: Mapping[int, Any], batch: Sequence[Any], arrays: Any = None) -> Call:
        arguments = batch if arrays is None else self.arguments(batch, arrays)
        return Call(self._fn, self.tree(new), *arguments)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(*arguments, run)` as a jitted function of a batch and those arguments.

        `run(new)` gives the model's float outputs for the batch, with `new` for some leaves.
        """
        known: list[tuple[Any, Any]] = []
        own = {key: self.array(key) for key in self.array_keys}

        def traced(batch: Sequence[Any], own: Any, arrays: Any, *arguments: Any) -> Any:
            def run(new: Mapping[int, Any]) -> list[jax.Array]:
                call = self.call({**own, **new}, batch, arrays)
                return float_outputs(call.run(Interpreter(Settings()))[0])

            return function(*arguments, run)

        def on_batch(batch: Sequence[Any], *arguments: Any) -> Any:
            arrays, form = self.arrays_and_form(batch)
            jitted = next((jitted for other, jitted in known if other == form), None)
            if jitted is None:
                known.append((form, jitted := jax.jit(partial(traced, batch))))
            return jitted(own, arrays, *arguments)

        return on_batch

    def matrices(self) -> dict[int, Any]:
        arrays = {key: self.leaves[key][1] for key in self._keys}
        return {
            key: x
            for key, x in arrays.items()
            if isinstance(x, jax.Array | np.ndarray)
            and x.dtype.name in FLOAT_NAMES
            and sum(length > 1 for length in x.shape) > 1
            and x.size
        }

    def tree(self, new: Mapping[int, Any]) -> Any:
        return with_leaves_and_ties(self._params, self._leaves_with(new))

    def uses(self, new: Mapping[int, Any]) -> dict[int, list[Use]]:
        """What the model would do with these arrays in place of its own."""
        leaves, found = list(self._call.leaves), defaultdict(list)
        leaves[self._start : self._start + len(self.leaves)] = self._leaves_with(new)
        keys = dict(enumerate(self._keys, self._start))
        for use in self._call.with_leaves(leaves).uses(Settings()):
            if (key := keys.get(use.leaf.position, -1)) in new:
                found[key].append(use)
        return dict(sorted(found.items()))

    @cached_property
    def matrix_uses(self) -> dict[int, list[Use]]:
        """What the model would do with each of its matrices, if they were all quantized."""
        return self.uses({key: _int8.eval_shape(x) for key, x in self.matrices().items()})

    @cached_property
    def flows(self) -> Flows:
        """Its sources are the `array_keys`, and then the arrays of the example."""

        def run(own: list[Any], arrays: list[Any]) -> list[jax.Array]:
            call = self.call(dict(zip(keys, own, strict=True)), self._example_args, arrays)
            result = call.run(Interpreter(Settings()))[0]
            return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

        keys, (arrays, _) = self.array_keys, self.arrays_and_form(self._example_args)
        return Flows(jax.make_jaxpr(run)(list(map(self.array, keys)), arrays), len(keys))

    @property
    def example_places(self) -> list[int]:
        """For each array of the example, which of the `example_args` holds it."""
        return [
            place
            for place, argument in enumerate(self._example_args)
            for _ in jax.tree.leaves(self.arrays_and_form([argument])[0])
        ]

    def first_rule(self, key: int, rules: list[Rule]) -> Rule | None:
        """The first that matches any of the array's paths."""
        paths = [path for (path, _), own in zip(self.leaves, self._keys, strict=True) if own == key]
        return next((r for r in rules for path in paths if r.matches(path, self.array(key))), None)

    def rules_of(self, weights: Container[int], rules: list[Rule]) -> dict[int, Rule]:
        """For each weight, the first rule that matches any of its paths."""
        pairs = zip(self.leaves, self._keys, strict=True)
        leaves = [(path, x if key in weights else None) for (path, x), key in pairs]
        found: dict[int, Rule] = {}
        for position, rule in sorted(winning_rules("weights", rules, leaves).items()):
            if (key := self._keys[position]) in weights:
                found[key] = min(rule, found.get(key, rule), key=rules.index)
        return found

    def check_finite(self, keys: Iterable[int]) -> None:
        leaves = (self.leaves[key] for key in keys)
        if broken := [path for path, x in leaves if not is_all_finite(x)]:
            raise ValueError(
                f"The weights at {listed(broken)} hold NaN or ±inf. Repair them, or leave them "
                f"alone with a rule of None in `weights`."
            )

    def _leaves_with(self, new: Mapping[int, Any]) -> list[Any]:
        return [new.get(key, x) for key, (_, x) in zip(self._keys, self.leaves, strict=True)]


@jax.jit
def _int8(x: jax.Array) -> QArray:
    """With one scale, it survives every reshape and slice."""
    return quantize(x, "int8")


def _check_has_arrays(leaves: list[Any]) -> None:
    if not any(isinstance(x, ARRAYS) or is_quantized(x) for x in leaves):
        raise TypeError(
            f"`params` must be a pytree of arrays, but the types of its leaves are "
            f"{listed(dict.fromkeys(type(x).__name__ for x in leaves))}. Pass the model's arrays, "
            f"as in a dict or a list, and a function `fn` that takes them."
        )


def _as_arguments(batch: Any, example_args: tuple[Any, ...]) -> Sequence[Any]:
    """Data loaders give lists for tuples, and a lone argument as it is."""
    is_lone = len(example_args) == 1 and isinstance(batch, list) and type(example_args[0]) is list
    arguments = batch if isinstance(batch, tuple | list) and not is_lone else [batch]
    if len(arguments) != len(example_args):
        raise ValueError(
            f"Each batch of `data` must hold as many arguments as `example_args`, which is "
            f"{len(example_args)}, but one holds {len(arguments)}."
        )
    return arguments


def _copied(arguments: Sequence[Any]) -> Sequence[Any]:
    """Batches are held for a while, and a loader may fill the same host arrays again."""
    leaves = [x.copy() if isinstance(x, np.ndarray) else x for _, x in leaves_with_paths(arguments)]
    return with_leaves_and_ties(arguments, leaves)


def _nothing(*_: Any) -> None:
    """Makes a `Call` of arguments alone."""
