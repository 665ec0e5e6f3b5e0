"""`quantize_tree` and `dequantize_tree`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant._arguments.arrays import as_given, from_torch
from jaxquant._arguments.calibration import warn_of_unused_percentile
from jaxquant._arguments.paths import is_qarray, leaves_with_keys, listed, path_of
from jaxquant._arguments.ties import once_per_array, with_leaves_and_ties
from jaxquant._calibrate.calibrate import calibrate
from jaxquant._convert.dequantize import dequantize
from jaxquant._convert.quantize import quantize
from jaxquant._ptq.nonfinite import hides_nonfinite
from jaxquant._types.names import is_float
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme
from jaxquant._types.suspect import warn


def quantize_tree(
    tree: Any,
    rules: SchemeLike | Mapping[str, SchemeLike | None],
    *,
    method: str = "minmax",
    percentile: float = 99.99,
) -> Any:
    """`tree` with the float arrays that `rules` pick replaced by `QArray`s.

    NaN or ±inf that a scheme turns into numbers give a warning, except under `jit`. Everything
    else passes through, torch tensors as NumPy arrays, and what was tied stays tied. A rule that
    matches nothing, or only what earlier rules took, is an error.

    Args:
      tree: Any pytree, such as a dict, an Equinox module, or a Flax NNX module or state.
      rules: `{pattern: scheme}`, where the first match wins and None leaves an array alone. A
        pattern is a glob on paths such as `"layers/0/weight"`, in which `*` also crosses slashes.
        One that ends in `*` quantizes only arrays of two or more axes (after the scheme's
        `batch_dims`), and so spares biases and gains. A bare scheme means `{"*": scheme}`.
      method, percentile: As for `calibrate`.

    >>> model = {"embed": jnp.ones((9, 32)), "head": {"w": jnp.ones((32, 4)), "b": jnp.ones(4)}}
    >>> small = jq.quantize_tree(model, {"embed": None, "*": "int8"})
    >>> small["head"]["w"]
    QArray(float32[32,4], Scheme('int8'), 132 bytes)
    >>> small["embed"] is model["embed"], small["head"]["b"] is model["head"]["b"]
    (True, True)
    """
    leaves = leaves_with_paths(tree)
    schemes = _choose_schemes(_check_rules(rules), leaves)
    quantized = once_per_array(calibrate_and_quantize)
    results, hidden = [], []
    for (path, leaf), scheme in zip(leaves, schemes, strict=True):
        if scheme is None or is_qarray(leaf):
            results.append(leaf)
            continue
        with noting_array(path, leaf):
            results.append(quantized(as_given(path or "tree", leaf), scheme, method, percentile))
        if hides_nonfinite(leaf, results[-1]):
            hidden.append(path)
    if hidden:
        warn(
            f"The arrays at {listed(hidden)} hold NaN or ±inf, which their schemes turn into "
            f"finite values."
        )
    return with_leaves_and_ties(tree, results)


def dequantize_tree(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """`tree` with every `QArray` dequantized, to `dtype` or by default to its own.

    >>> jq.dequantize_tree({"w": jq.quantize([1.0, 2.1], "int8", 0.5), "step": 3})
    {'step': 3, 'w': Array([1., 2.], dtype=float32)}
    """
    dequantized = once_per_array(lambda q: dequantize(q, dtype))
    leaves = [dequantized(leaf) if is_qarray(leaf) else leaf for _, leaf in leaves_with_keys(tree)]
    return with_leaves_and_ties(tree, leaves)


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """The leaves, with each torch tensor as one NumPy array however often it occurs."""
    leaves = list(leaves_with_keys(tree))
    converted = {id(leaf): from_torch(leaf) for _, leaf in leaves}
    return [(path_of(keys), converted[id(leaf)]) for keys, leaf in leaves]


@contextmanager
def noting_array(path: str, array: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if path:
            error.add_note(f"This is about the array at {path!r}, of shape {array.shape}.")
        raise


def calibrate_and_quantize(x: Any, scheme: Scheme, method: str, percentile: float) -> QArray:
    if method != "minmax":
        return quantize(x, scheme, calibrate(x, scheme, method, percentile=percentile))
    warn_of_unused_percentile(method, percentile)
    # `quantize` finds the extremes itself, in the same pass over the data.
    return quantize(x, scheme)


def holds_floats(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray):
        return is_float(leaf.dtype) or getattr(leaf.dtype, "kind", None) == "f"
    return is_qarray(leaf)


def is_matrix(leaf: Any, scheme: Scheme) -> bool:
    return leaf.ndim - scheme.batch_dims >= 2


class _Rule(NamedTuple):
    pattern: str
    scheme: Scheme | None

    @property
    def spares_vectors(self) -> bool:
        return self.scheme is not None and self.pattern.endswith("*")

    def matches(self, path: str, leaf: Any) -> bool:
        # A path may itself hold a character that means something in a glob.
        if path != self.pattern and not fnmatchcase(path, self.pattern):
            return False
        if self.scheme is None:
            return True
        return holds_floats(leaf) and (not self.spares_vectors or is_matrix(leaf, self.scheme))


def _check_rules(rules: Any) -> list[_Rule]:
    if not isinstance(rules, Mapping):
        if rules is None or isinstance(rules, list | tuple):
            raise TypeError(
                f"`rules` must be a scheme or a dict of patterns and schemes, but is {rules!r}."
            )
        return [_Rule("*", as_scheme(rules))]
    for pattern in rules:
        if not isinstance(pattern, str):
            raise TypeError(
                f"The keys of `rules` must be patterns such as '*/weight', but one is {pattern!r}."
            )
    return [_Rule(key, None if value is None else as_scheme(value)) for key, value in rules.items()]


def _choose_schemes(rules: list[_Rule], leaves: list[tuple[str, Any]]) -> list[Scheme | None]:
    winners: dict[int, _Rule] = {}
    for rule in rules:
        matched = [i for i, (path, leaf) in enumerate(leaves) if rule.matches(path, leaf)]
        if not matched:
            kind = " of two or more axes" if rule.spares_vectors else ""
            raise ValueError(
                f"The pattern {rule.pattern!r} of `rules` matches no float array{kind}. The paths "
                f"of the float arrays are {listed(p for p, leaf in leaves if holds_floats(leaf))}."
            )
        # A final "*" is a default, which may well have nothing left to do.
        if rule.pattern != "*" and winners.keys() >= set(matched):
            raise ValueError(
                f"The pattern {rule.pattern!r} of `rules` has no effect, because the first match "
                f"wins. Put it before {winners[matched[0]].pattern!r}."
            )
        winners = dict.fromkeys(matched, rule) | winners
    return [winners[i].scheme if i in winners else None for i in range(len(leaves))]
