"""`quantize_model(recipe=)`: the weights under which `quantized` computes a recipe's forward pass.

Training rounds each operand where it is multiplied, and deployment rounds each array once. A
table that is looked up too keeps its floats for that. Any other difference is refused.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._arguments.paths import listed_by_remark
from jaxquant._interpret.interpreter import Handler, Site, Use
from jaxquant._interpret.product import Product
from jaxquant._interpret.tracked import values_of
from jaxquant._ops.products.contraction import lengths
from jaxquant._ptq.matrices import Roles, template
from jaxquant._ptq.model import Model
from jaxquant._ptq.targets import check_target_activations, writable
from jaxquant._training.geometry import geometry_of
from jaxquant._training.products import Layer
from jaxquant._training.recipe import Recipe
from jaxquant._training.swap import Swapper
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import with_activations
from jaxquant._types.scheme import CONVENTIONS, Scheme, extents_of


class Forward(NamedTuple):
    """How training rounds the operands of one weight's products."""

    activations: Any
    weights: Any
    casts: tuple[np.dtype, ...]  # The 16-bit floats that the model casts the weight to first.
    is_looked_up: bool = False  # Training reads those rows as floats.


def forward_pass(
    model: Model, roles: Mapping[int, Roles], recipe: Recipe, target: str | None
) -> dict[int, Forward]:
    """For the weights that the recipe rounds."""
    swapper = Swapper(recipe, jax.random.key(0), None)
    jax.eval_shape(
        lambda arrays: swapper.trace(model.fn, (model.tree(arrays), *model.example_args), (0,)),
        model.arrays,
    )
    found, obstacles, places = {}, {}, defaultdict(list)
    for key, (path, _) in zip(model.keys, model.leaves, strict=True):
        if path in swapper.layers:
            places[key].append(path)
    for key, paths in places.items():
        layers = [layer for path in paths for layer in swapper.layers[path]]
        casts = tuple({dtype for path in paths for dtype in swapper.casts[path]})
        forward, *others = {
            Forward(x.operands[0].scheme, x.operands[1].scheme, casts) for x in layers
        }
        if not (forward.weights or forward.activations or others):
            continue
        if key not in roles:
            obstacles[key] = "arithmetic comes before its product, so apply that beforehand"
        elif others or casts[1:] or len({layer.dtypes[1] for layer in layers}) > 1:
            obstacles[key] = "its products round it in different ways"
        elif own := [why for x in layers for why in _obstacles(x, model.array(key), roles[key])]:
            obstacles[key] = own[0]
        else:
            found[key] = forward

    templates = {}
    for key, (activations, weights, *_) in found.items():
        if target:
            check_target_activations(target, activations, False)
            if writable(target, [weights], model.path(key), model.array(key), roles[key]) != [
                weights
            ]:
                obstacles[key] = f"{target} cannot hold its scheme"
        try:
            q = template(model.array(key), roles[key], weights)
            templates[key] = with_activations(q, activations) if activations else q
        except DeclinedError:
            obstacles[key] = "its own shape cuts its blocks"
    for key, uses in model.uses(templates, _InTrainingOrder()).items():
        if why := _other_use(uses, roles[key], len(places[key])):
            obstacles[key] = why
        elif any(use.kind == "lookup" for use in uses):
            found[key] = found[key]._replace(is_looked_up=True)
            dtype = swapper.layers[places[key][0]][0].dtypes[1]
            if target:
                obstacles[key] = f"{target} cannot hold the floats that its lookups read"
            elif set(found[key].casts) - {dtype}:
                obstacles[key] = "it is cast to 16 bits, perhaps only for its lookups"
    _refuse(model, obstacles)
    return found


def _obstacles(layer: Layer, array: Any, roles: Roles) -> Iterator[str]:
    (x, w, *_), product = layer.operands, layer.product
    if w.scheme is None:
        yield "it stays float, and only a QArray can say how its input is rounded"
        return
    if w.hadamard:
        yield "the forward product is rotated"
    for scheme, mode, *_ in x, w:
        if scheme and mode not in (None, CONVENTIONS[scheme.convention].rounding):
            yield f"the forward product rounds by {mode!r}"
    if x.scheme:
        rows, _ = extents_of(x.scheme, 2)
        # Training has a scale for each product of a batch, but one for all rows of a ragged one.
        is_batched = math.prod(lengths(layer.shapes[0], product.x.batch)) > 1
        has_one_scale = x.scheme.axis is None and not is_batched
        is_ragged = product.primitive is not None and bool(product.w.batch)
        if not (rows == 1 or has_one_scale) or (is_ragged and x.scheme._has_two_levels):
            yield "the scales of its input would span other rows"
    sides = (math.prod(lengths(layer.shapes[1], side)) for side in layer.axes[1][1:])
    matrix = roles.as_matrices(array.shape)[-2:]
    for part, whole, extent in zip(sides, matrix, _widest_groups(w.scheme), strict=True):
        if part != whole and (extent is None or math.gcd(part, whole) % extent):
            yield "it is cut or joined before its product, where its scales span other values"


def _widest_groups(scheme: Scheme) -> tuple[int | None, ...]:
    """The extents along (out, in) of the values that share any parameter."""
    if scheme._has_two_levels:
        return None, None
    extents, blocks = extents_of(scheme, 2), getattr(scheme.scale_scheme, "block_size", 1)
    return tuple(n * blocks if n and n > 1 else n for n in extents)


class _InTrainingOrder(Handler):
    """Reports the contracting axes of each product in the order that training runs blocks along."""

    def product(self, site: Site, product: Product) -> jax.Array:
        geometry = geometry_of(site, product)
        site.report(product.w, "product", inputs=geometry.window + geometry.w.contracting)
        return site.bind(*map(values_of, product.operands))[0]


def _other_use(uses: list[Use], roles: Roles, rounded_places: int) -> str | None:
    uses = [use for use in uses if use.kind != "lookup"]
    for use in uses:
        if use.kind != "product":
            return use.reason or f"`{use.primitive}` also reads it"
        if tuple(axis for axis in use.inputs if use.leaf.shape[axis] > 1) != roles.inputs:
            return "a product contracts other axes than its inputs, or in another order"
    is_partly_float = len({use.leaf.position for use in uses}) > rounded_places
    return "it is tied to a weight that stays float" if is_partly_float else None


def _refuse(model: Model, obstacles: Mapping[int, str]) -> None:
    if lines := listed_by_remark((model.path(key), obstacles[key]) for key in sorted(obstacles)):
        raise ValueError(
            f"No QArray computes what `recipe` does with these weights:\n{lines}Give them other "
            f"rules in the recipe, such as None for floats."
        )
