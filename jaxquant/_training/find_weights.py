"""Which arguments of a call hold the weights to train."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from jaxquant._arguments.paths import Keys, is_leaf, is_quantized, leaves_with_keys, path_of
from jaxquant._interpret.float_weight import FloatWeight
from jaxquant._interpret.origins import Meeting, Origins, Stage
from jaxquant._interpret.tracing import ARRAYS, Call
from jaxquant._interpret.weight import is_weight, long_axes
from jaxquant._training.learned.quantizer import Quantizer
from jaxquant._types.checks import check_integer
from jaxquant._types.names import FLOAT_NAMES

# The first key of a leaf of a `Call`.
_FUNCTION, _POSITIONAL, _KEYWORD = range(3)


def check_argnums(argnums: Any) -> tuple[int, ...] | None:
    if argnums is None:
        return None
    numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
    return tuple(check_integer("argnums", number, minimum=0) for number in numbers)


class Weights:
    """A call, and once `marked` has seen its program, the matrices that are its weights."""

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, argnums: Sequence[int] | None
    ) -> None:
        if argnums and max(argnums) >= len(args):
            raise ValueError(
                f"`argnums` is {argnums}, but there are {len(args)} positional arguments."
            )
        fn, opened, kwargs = _opened(fn, args, kwargs)
        self.call, self._bound = Call(fn, *opened, **kwargs), len(opened) - len(args)
        self._holders: list[Keys] = [(_POSITIONAL, self._bound + n) for n in argnums or ()]
        self._keys = [
            keys
            for keys, x in zip(self.call.keys, self.call.leaves, strict=True)
            if isinstance(x, ARRAYS) or is_quantized(x)
        ]
        self._matrices = _matrices(self.call.tree, self._keys, self.call.arrays)
        # These are by position among the call's arrays.
        self.paths: dict[int, str] = {}
        self._packed: set[int] = set()

    def marked(self, jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
        """The call's arrays, with a `FloatWeight` for each of the arguments that hold weights.

        Paths start with the argument's number only if there are several.
        """
        arguments = list(map(_argument, self._keys))
        self._origins = Origins(
            jaxpr, [each if i in self._matrices else None for i, each in enumerate(arguments)]
        )
        holders = self._holders or [self._holder_by_use()]
        self._packed = {i for i, x in enumerate(arrays) if is_weight(x)}
        own = {i for i, argument in enumerate(arguments) if argument in holders} - self._packed
        self.paths = {
            i: path_of(keys[len(arguments[i]) - (len(holders) > 1) :])
            for i, keys in self._matrices.items()
            if i in own
        }
        return [
            FloatWeight(x, (self.paths[i],) if i in self.paths else ()) if i in own else x
            for i, x in enumerate(arrays)
        ]

    @property
    def tables(self) -> set[str]:
        """Those whose rows are looked up."""
        return {path for i, path in self.paths.items() if i in self._origins.tables}

    def missed(self, multiplied: Collection[str]) -> Iterator[tuple[str, str]]:
        """The path and the primitive of each that reaches a product with none of `multiplied`."""
        seen = self._packed | {i for i, path in self.paths.items() if path in multiplied}
        for operand, other, primitive, *_ in self._origins.meetings:
            rivals = other.inputs if other.stage == Stage.GIVEN else frozenset()
            if not seen & (operand.inputs | rivals):
                yield from (
                    (self.paths[i], primitive) for i in sorted(operand.inputs & {*self.paths})
                )

    def _holder_by_use(self) -> Keys:
        """Weights meet activations, where a batch meets only weights.

        A model of one layer has no activations, and some batches do meet them. So custom has a
        say too: weights come first, and lie as in `x @ w`. It takes two of these three signs.
        """
        holders = list(dict.fromkeys(map(_argument, self._matrices.values())))
        uses: dict[Any, list[Meeting]] = defaultdict(list)
        for use in self._origins.meetings:
            is_factor = use.other.stage == Stage.GIVEN and self._shares_argument(use)
            if not is_factor:
                uses[self._origins.argument_of(use.operand)].append(use)
        deep = {holder for holder, own in uses.items() if any(map(self._meets_activation, own))}
        # What `fn` closes over may be a model, if nothing else is there for a batch to meet.
        deep -= {None} if holders[1:] else set()
        if not (used := [holder for holder in holders if holder in uses]):
            return holders[0] if holders else (_FUNCTION,)

        def signs(holder: Keys) -> int:
            is_first = holder == holders[0] and (holder[0] != _KEYWORD or not holders[1:])
            is_kernel = 2 * sum(use.is_like_kernel for use in uses[holder]) > len(uses[holder])
            return 2 if self._is_module(holder) else (holder in deep) + is_first + is_kernel

        likely = [holder for holder in used if signs(holder) >= 2]
        if len(likely) == 1 and (not deep or likely[0] in deep or self._is_module(likely[0])):
            return likely[0]
        raise ValueError(
            f"Matrices of {' and '.join(map(self._name, used))} are multiplied, and their use does "
            f"not show which are the weights. Pass the weights to the function by position, and "
            f"name them in `argnums`."
        )

    def _shares_argument(self, use: Meeting) -> bool:
        return self._origins.share_argument(use.operand, use.other)

    def _meets_activation(self, use: Meeting) -> bool:
        return use.is_only_choice or use.other.stage == Stage.COMPUTED or self._shares_argument(use)

    def _is_module(self, holder: Any) -> bool:
        part = self.call.tree[holder[0]]
        return holder[0] == _FUNCTION or callable(part[holder[1]])

    def _name(self, holder: Any) -> str:
        if holder[0] == _KEYWORD:
            return f"`{holder[1]}`"
        number = -1 if holder[0] == _FUNCTION else holder[1] - self._bound
        return "`fn` itself" if number < 0 else f"argument {number}"


def _matrices(tree: Any, keys: Sequence[Keys], arrays: Sequence[Any]) -> dict[int, Keys]:
    """Their keys, by position. A learned quantizer counts as its first leaf, under its own keys."""
    nodes = leaves_with_keys(tree, is_leaf=lambda x: isinstance(x, Quantizer) or is_leaf(x))
    quantizers = {own for own, node in nodes if isinstance(node, Quantizer)}
    first: dict[Keys, int] = {}
    for i, own in enumerate(keys):
        first.setdefault(next((own[:n] for n in range(len(own)) if own[:n] in quantizers), own), i)
    return {i: own for own, i in first.items() if _is_matrix(arrays[i])}


def _opened(fn: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Sequence[Any], Any]:
    """The same call, with what a partial application or a method holds among its arguments."""
    if isinstance(fn, partial):
        return _opened(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and any(_is_matrix(x) for _, x in leaves_with_keys(fn.__self__)):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _argument(keys: Keys) -> Keys:
    return keys[: 1 if keys[0] == _FUNCTION else 2]


def _is_matrix(x: Any) -> bool:
    holds_floats = is_quantized(x) or (isinstance(x, ARRAYS) and x.dtype.name in FLOAT_NAMES)
    return holds_floats and len(long_axes(x.shape)) > 1
