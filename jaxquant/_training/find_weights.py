"""Which arguments of a call hold the weights to train."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from jaxquant._arguments.paths import Keys, is_leaf, is_quantized, leaves_with_keys, path_of
from jaxquant._interpret.call import FUNCTION, KEYWORD, POSITIONAL, Call, argument_of, is_matrix
from jaxquant._interpret.flow import Flows, Operand, Stage
from jaxquant._interpret.tracked import Leaf, Origin, Tracked, Value
from jaxquant._training.learned.quantizer import Quantizer
from jaxquant._types.checks import check_integer


def check_argnums(argnums: Any) -> tuple[int, ...] | None:
    if argnums is None:
        return None
    numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
    return tuple(check_integer("argnums", number, minimum=0) for number in numbers)


class FloatWeights:
    """A traced call, and the matrices that are its weights."""

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, argnums: Sequence[int] | None
    ) -> None:
        if argnums and max(argnums) >= len(args):
            raise ValueError(
                f"`argnums` is {argnums}, but there are {len(args)} positional arguments."
            )
        fn, opened, kwargs = _opened(fn, args, kwargs)
        self.call, self._bound = Call(fn, *opened, **kwargs), len(opened) - len(args)
        self.traced = self.call.trace()
        # All these go by position among the call's arrays.
        arrays, keys = self.call.arrays, [self.call.keys[i] for i in self.call.positions]
        self._matrices = _matrices(self.call.tree, keys, arrays)
        arguments = list(map(argument_of, keys))
        of_matrices = [each if i in self._matrices else None for i, each in enumerate(arguments)]
        self._flows = Flows(self.traced.jaxpr, of_matrices)
        self._candidates = [
            x for x in self._flows.operands if x.is_matrix and x.own.stage != Stage.COMPUTED
        ]
        named: list[Keys] = [(POSITIONAL, self._bound + n) for n in argnums or ()]
        holders = named or [self._holder_by_use()]
        self._packed = {i for i, x in enumerate(arrays) if is_quantized(x)}
        self._floats = {i for i, each in enumerate(arguments) if each in holders} - self._packed
        # Paths start with the argument's number only if there are several.
        self.leaves = {
            i: Leaf.of(arrays[i], i, path_of(own[len(arguments[i]) - (len(holders) > 1) :]))
            for i, own in self._matrices.items()
            if i in self._floats
        }
        self.tables = {leaf.path for i, leaf in self.leaves.items() if i in self._flows.tables}

    def tracked(self, arrays: Sequence[Any]) -> list[Value]:
        """Their axes do not matter, as they are quantized where they are multiplied."""
        values = self.call.with_arrays(arrays).tracked()
        for i in self._floats:
            values[i] = Tracked(arrays[i], (Origin(self.leaves[i]),) if i in self.leaves else ())
        return values

    def missed(self, multiplied: Collection[str]) -> Iterator[tuple[str, str]]:
        """The path and the primitive of each that reaches a product with none of `multiplied`."""
        seen = self._packed | {i for i, leaf in self.leaves.items() if leaf.path in multiplied}
        for x in self._candidates:
            rivals = x.other.sources if x.other.stage == Stage.GIVEN else frozenset()
            if not seen & (x.own.sources | rivals):
                for i in sorted(x.own.sources & self.leaves.keys()):
                    yield self.leaves[i].path, x.primitive

    def _holder_by_use(self) -> Keys:
        """Weights multiply activations, where a batch multiplies only weights.

        A model of one layer has no activations, and some batches do multiply them. So custom
        has a say too: weights come first, and lie as in `x @ w`. It takes two of these three signs.
        """
        holders = list(dict.fromkeys(map(argument_of, self._matrices.values())))
        uses: dict[Any, list[Operand]] = defaultdict(list)
        for use in self._candidates:
            is_factor = use.other.stage == Stage.GIVEN and self._shares_argument(use)
            if not is_factor:
                uses[self._flows.argument_of(use.own)].append(use)
        deep = {
            holder for holder, own in uses.items() if any(map(self._multiplies_activation, own))
        }
        # What `fn` closes over may be a model, if nothing else is there for a batch to multiply.
        deep -= {None} if holders[1:] else set()
        if not (used := [holder for holder in holders if holder in uses]):
            return holders[0] if holders else (FUNCTION,)

        def signs(holder: Keys) -> int:
            is_first = holder == holders[0] and (holder[0] != KEYWORD or not holders[1:])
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

    def _shares_argument(self, use: Operand) -> bool:
        return self._flows.share_argument(use.own, use.other)

    def _multiplies_activation(self, use: Operand) -> bool:
        return use.is_only_choice or use.other.stage == Stage.COMPUTED or self._shares_argument(use)

    def _is_module(self, holder: Any) -> bool:
        part = self.call.tree[holder[0]]
        return holder[0] == FUNCTION or callable(part[holder[1]])

    def _name(self, holder: Any) -> str:
        if holder[0] == KEYWORD:
            return f"`{holder[1]}`"
        number = -1 if holder[0] == FUNCTION else holder[1] - self._bound
        return "`fn` itself" if number < 0 else f"argument {number}"


def _matrices(tree: Any, keys: Sequence[Keys], arrays: Sequence[Any]) -> dict[int, Keys]:
    """Their keys, by position. A learned quantizer counts as its first leaf, under its own keys."""
    nodes = leaves_with_keys(tree, is_leaf=lambda x: isinstance(x, Quantizer) or is_leaf(x))
    quantizers = {own for own, node in nodes if isinstance(node, Quantizer)}
    first: dict[Keys, int] = {}
    for i, own in enumerate(keys):
        first.setdefault(next((own[:n] for n in range(len(own)) if own[:n] in quantizers), own), i)
    return {i: own for own, i in first.items() if is_matrix(arrays[i])}


def _opened(fn: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Sequence[Any], Any]:
    """The same call, with what a partial application or a method holds among its arguments."""
    if isinstance(fn, partial):
        return _opened(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and any(is_matrix(x) for _, x in leaves_with_keys(fn.__self__)):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs
