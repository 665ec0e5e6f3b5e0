"""One call under a recipe: the schemes, random bits and history of each product."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._arguments.paths import listed, listed_by_remark
from jaxquant._arguments.shardings import with_automatic_axes
from jaxquant._interpret.changes import carry_back
from jaxquant._interpret.fused import Fused, check_floats
from jaxquant._interpret.interpreter import Handler, Interpreter, Place, Site, Use
from jaxquant._interpret.product import Product, is_matrix_in
from jaxquant._interpret.tracked import Leaf, Tracked, Value, has_axes, is_data, values_of
from jaxquant._ptq.rules import check_rules, winning_rules
from jaxquant._training.arithmetic import through_arithmetic
from jaxquant._training.deployed import as_deployed
from jaxquant._training.find_weights import FloatWeights
from jaxquant._training.geometry import geometry_of
from jaxquant._training.operands import is_delayed
from jaxquant._training.products import Extras, Layer, in_low_precision
from jaxquant._training.recipe import Operand, Recipe
from jaxquant._types.scheme import spelled
from jaxquant._types.suspect import warn

OPERANDS = 6
_MIXED = "it is added to or indexed by an array from outside the arguments in `argnums`"
_logger = logging.getLogger("jaxquant")


class _State(NamedTuple):
    key: jax.Array | None
    maxima: jax.Array | None


class Swapper(Handler):
    """The handler that swaps each product of a float weight for one in low precision."""

    allows_writes = False

    def __init__(self, recipe: Recipe, key: jax.Array | None, maxima: jax.Array | None) -> None:
        self._recipe, self._state = recipe, _State(key, maxima)
        self._recipes: dict[str, Recipe] = {}  # For the weights that are not skipped.
        self._patterns: dict[str, str] = {}  # For those of them that a rule names.
        self._multiplied: set[str] = set()
        self._tables: set[str] = set()
        self._uses: dict[Use, None] = {}
        self._surprises: dict[str, str] = {}  # What a weight gets in place of its recipe.
        # By place and not by count, as JAX may trace the body of a loop twice.
        self._numbers: dict[tuple[int, ...], int] = {}
        self._first_rows: dict[tuple[int, ...], int] = {}
        self.paths: list[str] = []  # For each row of a history.
        self.layers: dict[str, list[Layer]] = defaultdict(list)  # The products of each weight.
        self.casts: dict[str, set[Any]] = defaultdict(set)  # The dtypes that it is rounded to.

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, argnums: Any) -> Any:
        weights = FloatWeights(fn, args, kwargs, argnums)
        result, changes = self._run(weights, weights.call.arrays)
        self._check()
        carry_back(weights.call.tree, changes)
        return result

    def trace(self, fn: Callable[..., Any], args: Any, argnums: Any) -> None:
        self._trace(FloatWeights(fn, args, {}, argnums))
        self._check()

    def explain(self, fn: Any, args: Any, argnums: Any) -> tuple[list[Use], dict[Leaf, str]]:
        """The products in low precision, and why the other matrices have none."""
        self._trace(weights := FloatWeights(fn, args, {}, argnums))
        own = set(weights.leaves.values())
        uses = [use for use in self._uses if use.kind == "product" or use.leaf not in own]
        swapped = {use.leaf for use in uses}

        def why(path: str) -> str:
            if path in self._surprises:
                return self._surprises[path].removeprefix("floats ")
            is_asked = path in self._recipes
            return "no product takes it as a matrix" if is_asked else "its rule asks for floats"

        return uses, {x: why(x.path) for x in weights.leaves.values() if x not in swapped}

    def other(self, site: Site, operands: Sequence[Value]) -> Sequence[Value]:
        if site.name == "convert_element_type" and site.result.dtype.itemsize < 4:
            for leaf, _ in getattr(operands[0], "origins", ()):
                self.casts[leaf.path].add(site.result.dtype)
        return through_arithmetic(site, operands)

    def product(self, site: Site, product: Product) -> Value:
        if has_axes(product.w):
            return Fused().product(site, product)
        paths, recipe = [leaf.path for leaf, _ in product.w.origins], None
        is_empty = not all(atom.aval.size for atom in site.eqn.invars[:2])
        if is_matrix_in(product.w, product.w_axes) and not is_empty:
            check_floats(site)
            recipe = self._recipe_for(paths)
        if recipe:
            y = self._swapped(site, product, recipe, paths)
        else:
            (y,) = site.bind(*map(values_of, product.operands))
        # As in `w + up @ down`. It is no weight by itself, but leaves one a weight.
        return y if any(map(is_data, product.operands)) else Tracked(y)

    def _trace(self, weights: FloatWeights) -> None:
        jax.eval_shape(lambda arrays: self._run(weights, arrays)[:0], weights.call.arrays)

    def _run(self, weights: FloatWeights, arrays: Sequence[Any]) -> tuple[Any, Any]:
        self._choose_recipes(weights)
        interpreter = Interpreter(self, Place(self._state), uses=self._uses)
        outcome = weights.traced.evaluate(interpreter, weights.tracked(arrays))
        own = set(weights.leaves.values())
        lost = [
            (u.leaf.path, u.primitive, u.reason) for u in self._uses if u.reason and u.leaf in own
        ]
        lost += [(*each, _MIXED) for each in weights.missed(self._multiplied)]
        for path, primitive, reason in lost:
            if path in self._recipes:
                self._surprises.setdefault(path, f"floats at `{primitive}`, since {reason}")
        return outcome

    def _check(self) -> None:
        used = {self._patterns.get(path) for path in self._multiplied}
        if self._surprises:
            self._report()
        elif not self._multiplied:
            raise ValueError(
                "No float weight reaches a product or a convolution. The weights are the matrices "
                "of one argument, or of those in `argnums`. Those that the function closes over "
                "are not seen, and QArrays need `jaxquant.quantized`."
            )
        elif idle := sorted(set(self._patterns.values()) - used - {"*"}):
            warn(f"The rules for {listed(idle)} do nothing, as no product has such a weight.")

    def _choose_recipes(self, weights: FloatWeights) -> None:
        arrays = weights.call.arrays
        matrices = [(leaf.path, arrays[i]) for i, leaf in weights.leaves.items()]
        rules = check_rules("recipe", self._recipe._rules, lambda recipe: recipe)
        winners = winning_rules("recipe", rules, matrices)
        for i, (path, _) in enumerate(matrices):
            recipe = winners[i].scheme if i in winners else self._recipe
            if recipe and any(operand.scheme for operand in recipe._operands):
                self._recipes[path] = recipe
                self._patterns |= {path: winners[i].pattern} if i in winners else {}
        self._tables = weights.tables

    def _report(self) -> None:
        lines = listed_by_remark(self._surprises.items())
        warn(
            f"Some weights do not get what the recipe asks for:\n{lines}A rule for a weight "
            f"settles it: None for floats, or a recipe that it can follow."
        )

    def _recipe_for(self, paths: Sequence[str]) -> Recipe | None:
        self._multiplied.update(paths)
        recipes = list(dict.fromkeys(map(self._recipes.get, paths)))
        if len(recipes) > 1:
            warn(
                f"The weights {listed(paths)} are joined for one product, so all follow the first "
                f"recipe among them. Give them the same rule."
            )
        return next(filter(None, recipes), None)

    def _swapped(self, site: Site, given: Product, recipe: Recipe, paths: list[str]) -> jax.Array:
        product, result, place = geometry_of(site, given), site.result, site.interpreter.place
        assert place is not None
        x, w = (jnp.asarray(values_of(operand)) for operand in (given.x, given.w))
        others = () if given.group_sizes is None else (given.group_sizes,)
        _logger.debug("%s of shape %s follows %s", ", ".join(paths), w.shape, recipe)
        is_default = self._patterns.get(paths[0], "*") == "*"
        six, other = as_deployed(recipe._operands, product, w, paths[0] in self._tables, is_default)
        self._surprises |= dict.fromkeys(paths, other) if other else {}
        # A rotation cancels only in a plain sum, not across windows or groups of rows.
        six = [o._replace(hadamard=None) if product.primitive else o for o in six]
        site.report(given.w, "product", _described(six))
        arrays = x, w, result
        layer = Layer(product, tuple(six), *zip(*((a.shape, a.dtype) for a in arrays), strict=True))
        for path in paths:
            self.layers[path].append(layer)
        keys = self._keys(place) if any(o.rounding == "stochastic" for o in six) else None
        history = self._history(paths[0], place) if any(map(is_delayed, six)) else None
        arguments = x, w, history, Extras(keys, others)
        return with_automatic_axes(partial(in_low_precision, layer), result.sharding, *arguments)

    def _keys(self, place: Place) -> jax.Array:
        key, number = place.state.key, self._numbers.setdefault(place.equations, len(self._numbers))
        key = key if key.ndim == 0 else jax.random.wrap_key_data(key)
        key = jax.random.fold_in(key, number)
        for step in place.steps:
            key = jax.random.fold_in(key, step)
        return jax.random.split(key, OPERANDS)

    def _history(self, path: str, place: Place) -> jax.Array | None:
        """Each step has its own row, since the cotangents of a shared one would be added up."""
        loops = [(step, n) for step, n in zip(place.steps, place.lengths, strict=True) if n]
        if place.equations not in self._first_rows:
            self._first_rows[place.equations] = len(self.paths)
            self.paths += [path] * math.prod(length for _, length in loops)
        if place.state.maxima is None:
            return None
        row: Any = 0
        for step, length in loops:
            row = row * length + step
        return jnp.take(place.state.maxima, self._first_rows[place.equations] + row, 0, mode="clip")


def _described(six: Sequence[Operand]) -> str:
    x, w, dy = (spelled(o.scheme, 2) if o.scheme else "floats" for o in six[:3])
    return f"weights {w}; activations {x}; gradients {dy}"
