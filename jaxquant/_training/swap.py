"""One call under a recipe: which arrays are weights, and what each of their products is given."""

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import Keys, leaves_with_keys, path_of
from jaxquant._arguments.shardings import as_varying_as
from jaxquant._interpret.changes import carry_back
from jaxquant._interpret.float_weight import FloatWeight, Place, Product
from jaxquant._interpret.interpreter import Interpreter, Settings
from jaxquant._interpret.tracing import Call, check_function
from jaxquant._interpret.weight import long_axes
from jaxquant._ptq.rules import check_rules, winning_rules
from jaxquant._training.operands import is_delayed
from jaxquant._training.products import Extras, Layer, in_low_precision
from jaxquant._training.recipe import Recipe
from jaxquant._types.checks import check_integer
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.suspect import warn

OPERANDS = 6
_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct
_logger = logging.getLogger("jaxquant")


class Swapper:
    def __init__(self, recipe: Recipe, key: jax.Array | None, maxima: jax.Array | None) -> None:
        self._recipe, self._key, self._maxima = recipe, key, maxima
        self._recipes: dict[str, Recipe] = {}  # For the weights that are not spared.
        # By place and not by count, as JAX may trace the body of a loop twice.
        self._numbers: dict[tuple[int, ...], int] = {}
        self._first_rows: dict[tuple[int, ...], int] = {}
        self._has_met_weight = False
        self.paths: list[str] = []  # For each row of a history.

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, argnums: Any) -> Any:
        call = self._followed(fn, args, kwargs, argnums)
        result, changes = self._run(call)
        carry_back(call.tree, changes)
        return result

    def trace(self, fn: Callable[..., Any], args: Any, argnums: Any) -> None:
        call = self._followed(fn, args, {}, argnums)
        jax.eval_shape(lambda *arrays: self._run(call.with_arrays(arrays))[:0], *call.arrays)

    def _followed(self, fn: Callable[..., Any], args: Any, kwargs: Any, argnums: Any) -> Call:
        check_function(fn)
        if argnums and max(argnums) >= len(args):
            raise ValueError(f"`argnums` is {argnums}, but there are {len(args)} arguments.")
        fn, opened, kwargs = _opened(fn, args, kwargs)
        call = Call(fn, *opened, **kwargs)
        holders = argnums and [(1, len(opened) - len(args) + number) for number in argnums]
        paths = _paths_of_parameters(call, holders)
        matrices = [
            (path, call.leaves[i]) for i, path in paths.items() if _is_matrix(call.leaves[i])
        ]
        rules = check_rules("recipe", self._recipe._rules, lambda recipe: recipe)
        winners = winning_rules("recipe", rules, matrices)
        for i, (path, _) in enumerate(matrices):
            recipe = winners[i].scheme if i in winners else self._recipe
            if recipe and any(operand.scheme for operand in recipe._operands):
                self._recipes[path] = recipe
        return call.with_leaves(
            [
                FloatWeight(x, paths[i] if _is_matrix(x) else None) if i in paths else x
                for i, x in enumerate(call.leaves)
            ]
        )

    def _run(self, call: Call) -> tuple[Any, Any]:
        interpreter = Interpreter(Settings(swap=self._swap))
        outcome = call.run(interpreter)
        lost = [entry for entry in interpreter.lost if entry[0] in self._recipes]
        if lost:
            path, primitive, reason = lost[0]
            warn(
                f"The weight {path!r} stays float at `{primitive}`, since {reason}. That is the "
                f"first of {len(lost)} such uses. A rule of None spares a weight silently."
            )
        elif not self._has_met_weight:
            raise ValueError(
                "No weight reaches a product or a convolution. The weights are the float matrices "
                "of the first argument that has any, or of `argnums`. Those that the function "
                "closes over are not seen."
            )
        return outcome

    def _swap(
        self, path: str, place: Place, product: Product, operands: Sequence[jax.Array], result: Any
    ) -> jax.Array | None:
        self._has_met_weight = True
        if path not in self._recipes:
            return None
        recipe, (x, w, *others) = self._recipes[path], operands
        _logger.debug("%s of shape %s follows %s", path, w.shape, recipe)
        # A rotation cancels only in a plain sum, not across windows or groups of rows.
        six = [o._replace(hadamard=None) if product.primitive else o for o in recipe._operands]
        arrays = x, w, result
        layer = Layer(product, tuple(six), *zip(*((a.shape, a.dtype) for a in arrays), strict=True))
        keys = self._keys(place) if any(o.rounding == "stochastic" for o in six) else None
        history = self._history(path, place) if any(map(is_delayed, six)) else None
        history = history if history is None else as_varying_as(history, x)
        run = partial(in_low_precision, layer)
        if axes := result.sharding.mesh.explicit_axes:
            run = jax.sharding.auto_axes(run, axes=axes, out_sharding=result.sharding)
        return run(x, w, history, Extras(keys, tuple(others)))

    def _keys(self, place: Place) -> jax.Array:
        assert self._key is not None
        key = jax.random.fold_in(
            self._key, self._numbers.setdefault(place.equations, len(self._numbers))
        )
        for loop in place.loops:
            key = jax.random.fold_in(key, loop.step)
        return jax.random.split(key, OPERANDS)

    def _history(self, path: str, place: Place) -> jax.Array | None:
        """Each step has its own row, since the cotangents of a shared one would be added up."""
        loops = [(step, length) for step, length in place.loops if length]
        if place.equations not in self._first_rows:
            self._first_rows[place.equations] = len(self.paths)
            self.paths += [path] * math.prod(length for _, length in loops)
        if self._maxima is None:
            return None
        row: Any = 0
        for step, length in loops:
            row = row * length + step
        return jnp.take(self._maxima, self._first_rows[place.equations] + row, 0, mode="clip")


def check_argnums(argnums: Any) -> tuple[int, ...] | None:
    if argnums is None:
        return None
    numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
    return tuple(check_integer("argnums", number, minimum=0) for number in numbers)


def _opened(fn: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Sequence[Any], Any]:
    """The same call, with what a partial application or a method holds among its arguments."""
    if isinstance(fn, partial):
        return _opened(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and any(_is_matrix(x) for _, x in leaves_with_keys(fn.__self__)):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _paths_of_parameters(call: Call, holders: Sequence[Keys] | None) -> dict[int, str]:
    """By their position. Paths start with the argument's number only if several hold weights."""
    places = [keys[: 1 if keys[0] == 0 else 2] for keys in call.keys]
    if not holders:
        weighty = (p for p, x in zip(places, call.leaves, strict=True) if _is_matrix(x))
        holders = [next(weighty, ())]
    return {
        i: path_of(keys[len(place) - (len(holders) > 1) :])
        for i, (keys, place, x) in enumerate(zip(call.keys, places, call.leaves, strict=True))
        if place in holders and isinstance(x, _ARRAYS)
    }


def _is_matrix(x: Any) -> bool:
    return isinstance(x, _ARRAYS) and x.dtype.name in FLOAT_NAMES and len(long_axes(x.shape)) > 1
