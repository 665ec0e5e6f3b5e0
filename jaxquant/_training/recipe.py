"""`Recipe`: how each operand of a layer's three products is rounded."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from jaxquant._arguments.rounding import ROUNDINGS
from jaxquant._training.gradient_schemes import without_clipping, without_float16
from jaxquant._types.checks import check_choice, check_integer
from jaxquant._types.formats import Codebook
from jaxquant._types.model_schemes import activation_scheme, weight_scheme
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, named_axes, refuse_trellis

# The two operands of each product. These are `x @ w`, `dy @ w.T` and `x.T @ dy`.
PRODUCTS = {
    "forward": ("activations", "weights"),
    "input_gradient": ("gradients", "weights"),
    "weight_gradient": ("activations", "gradients"),
}
_TENSORS = ("weights", "activations", "gradients")
_LONGEST_HADAMARD = 256

Pair = tuple[SchemeLike | None, SchemeLike | None]


class Operand(NamedTuple):
    scheme: Scheme | None  # For a matrix whose last axis is the contracting one.
    rounding: str | None
    hadamard: int | None = None
    name: Any = None  # If it was given by one, which may mean another scheme in some layers.


def _fp4(name: str, block: int, weights: Scheme, activations: Scheme) -> dict[str, Any]:
    return {
        "weights": weights,
        "activations": activations,
        "gradients": name,
        "rounding": {"gradients": "stochastic"},
        "hadamard": block,
    }


_MXFP4, _NVFP4 = Scheme("mxfp4", scale_rule="ceil"), Scheme("nvfp4", scale_rule="search")
_PRESETS: dict[str, dict[str, Any]] = {
    "int8": dict.fromkeys(_TENSORS, Scheme("int8", axis=-2)),
    "fp8": {
        "weights": Scheme("float8_e4m3fn"),
        "activations": Scheme("float8_e4m3fn"),
        "gradients": Scheme("float8_e5m2"),
    },
    "fp8_block": {
        "weights": Scheme("float8_e4m3fn", block_size=(128, 128)),
        "activations": Scheme("float8_e4m3fn", block_size=128),
        "gradients": Scheme("float8_e4m3fn", block_size=128),
    },
    "mxfp8": dict.fromkeys(_TENSORS, Scheme("mxfp8", scale_rule="ceil")),
    # A square block is the same both ways, so both passes use the same weights.
    "mxfp4": _fp4("mxfp4", 32, Scheme("mxfp4", block_size=(32, 32), scale_rule="ceil"), _MXFP4),
    # Finer scales in the forward pass are worth more than that.
    "nvfp4": _fp4("nvfp4", 16, _NVFP4, _NVFP4),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """Sets the schemes under which `fake_quantized` runs a layer's three products.

    A scheme is written for a matrix whose last axis is the contracting one, and is transposed to
    suit each product. A name means what it does as `weights` or `activations` of `quantize_model`,
    so the forward pass is that of the deployed model. In the backward pass it has the same groups,
    and MX scales round up. A `Scheme` is taken as it is, and None keeps floats.

    Args:
      weights, activations, gradients: The scheme of `w`, `x` and `dy` in both their products.
      forward, input_gradient, weight_gradient: Two schemes in place of those, for the operands of
        `x @ w`, `dy @ w.T` or `x.T @ dy`.
      rounding: Maps any of the six names above to a mode of `cast`, or a product's to two.
      hadamard: Rotates both operands of the weight gradient in blocks of this many along the
        contracting axis, which spreads outliers. A dict gives a size for any product by its name.
      rules: `{pattern: recipe}` on the weights' paths, as for `quantize_tree`. None skips a
        weight. The others follow this recipe.

    Example:
      >>> jq.Recipe("mxfp4", "mxfp8", "mxfp8", rounding={"gradients": "stochastic"})
      Recipe(weights='mxfp4', activations='mxfp8', gradients='mxfp8', rounding={'gradients': 'sto...
    """

    weights: SchemeLike | None = None
    activations: SchemeLike | None = None
    gradients: SchemeLike | None = None
    _: dataclasses.KW_ONLY
    forward: Pair | None = None
    input_gradient: Pair | None = None
    weight_gradient: Pair | None = None
    rounding: Mapping[str, Any] | None = None
    hadamard: int | Mapping[str, int | None] | None = None
    rules: Mapping[str, Recipe | str | None] | None = None

    def __post_init__(self) -> None:
        # Copies, so that it stays what it was checked and hashed as.
        given = vars(self).items()
        vars(self).update({name: dict(x) for name, x in given if isinstance(x, Mapping)})
        hash(self)

    @staticmethod
    def preset(name: str, **changes: Any) -> Recipe:
        """Makes one of the usual recipes, with any changes.

        Args:
          name: `"int8"`, `"fp8"`, `"fp8_block"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"`.
          **changes: Arguments of `Recipe`, in place of the preset's.

        Returns:
          The `Recipe`.

        Example:
          >>> jq.Recipe.preset("nvfp4", rules={"head/*": None}).hadamard
          16
        """
        return Recipe(**_PRESETS[check_choice("name", name, _PRESETS)] | changes)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        """All six, in the order of `PRODUCTS`."""
        modes = _check_keys("rounding", self.rounding, (*_TENSORS, *PRODUCTS))
        sizes = self.hadamard
        if not isinstance(sizes, Mapping):
            sizes = {"weight_gradient": sizes}
        sizes = _check_keys("hadamard", sizes, tuple(PRODUCTS))
        operands = []
        for product, tensors in PRODUCTS.items():
            schemes = _pair(product, getattr(self, product), [getattr(self, t) for t in tensors])
            own = modes.get(product)
            own = (own, own) if isinstance(own, str) else own
            roundings = _pair(f"rounding[{product!r}]", own, [modes.get(t) for t in tensors])
            size = _check_hadamard(sizes.get(product))
            for tensor, scheme, mode in zip(tensors, schemes, roundings, strict=True):
                name = tensor if getattr(self, product) is None else product
                operands.append(
                    _operand(name, scheme, product, tensor, mode)._replace(hadamard=size)
                )
        return tuple(operands)

    @cached_property
    def _rules(self) -> dict[str, Recipe | None]:
        if not isinstance(self.rules, Mapping | None):
            raise TypeError(f"`rules` must be a dict of patterns, but is {self.rules!r}.")
        rules = {k: v if v is None else as_recipe(v) for k, v in (self.rules or {}).items()}
        if any(recipe and recipe.rules for recipe in rules.values()):
            raise ValueError("A recipe in `rules` may have no rules of its own.")
        return rules

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, as what is derived from them is private and may change."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._meaning == other._meaning

    def __hash__(self) -> int:
        return hash(self._meaning)

    @property
    def _meaning(self) -> Any:
        return self._operands, tuple(self._rules.items())

    def __repr__(self) -> str:
        given = self.__getstate__().items()
        return f"Recipe({', '.join(f'{k}={v!r}' for k, v in given if v is not None)})"


RecipeLike = Recipe | str | Mapping[str, Recipe | str | None]


def as_recipe(recipe: RecipeLike) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        return Recipe(rules=recipe)
    return Recipe.preset(check_choice("recipe", recipe, _PRESETS, "a Recipe or a dict of rules"))


def _check_keys(name: str, given: Any, keys: tuple[str, ...]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"`{name}` must be a dict such as {{'gradients': 'stochastic'}}, but is {given!r}."
        )
    for key in given or ():
        if key not in keys:
            raise ValueError(f"`{name}` has the key {key!r}, but the choices are {keys}.")
    return given or {}


def _pair(name: str, given: Any, default: list[Any]) -> list[Any]:
    if given is None:
        return default
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"`{name}` must be a pair, with one for each operand, but is {given!r}.")
    return list(given)


def _check_hadamard(size: Any) -> int | None:
    if size is None:
        return None
    size = check_integer("hadamard", size)
    if not 2 <= size <= _LONGEST_HADAMARD or size & (size - 1):
        raise ValueError(
            f"`hadamard` must be a power of two from 2 to {_LONGEST_HADAMARD}, but is {size}."
        )
    return size


def _operand(name: str, given: Any, product: str, tensor: str, mode: str | None) -> Operand:
    mode = mode if mode is None else check_choice("rounding", mode, ROUNDINGS)
    if given is None:
        return Operand(None, None)
    try:
        scheme = as_scheme(given)
        named_axes(scheme, 2)
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` must be None or a scheme for a matrix. {error}") from None
    refuse_trellis(name, scheme)
    if scheme.batch_dims:
        raise ValueError(f"`{name}` is for one matrix, so leave `batch_dims` out of {scheme}.")
    if mode and isinstance(scheme._code_format, Codebook):
        raise ValueError(f"`{name}` is a codebook, which takes no `rounding`, but has {mode!r}.")
    scheme = weight_scheme(given) if tensor == "weights" else activation_scheme(given)
    if isinstance(given, Scheme):
        return Operand(scheme, mode)
    if product != "forward" or mode == "stochastic":
        scheme = without_clipping(scheme, is_stochastic=mode == "stochastic")
    if tensor == "gradients":
        return Operand(without_float16(scheme), mode)
    return Operand(scheme, mode, name=given if isinstance(given, str) else scheme.format)
