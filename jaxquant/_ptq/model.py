"""`quantize_model`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.arrays import as_given
from jaxquant._convert.quantize import quantize
from jaxquant._interpret.interpreter import Use
from jaxquant._interpret.tracing import Call
from jaxquant._products.activations import check_activations
from jaxquant._ptq.matrices import (
    FALLBACK,
    for_matrices,
    outline,
    quantize_weight,
    scheme_for,
    suits,
)
from jaxquant._ptq.models import Model
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.ranges import with_static_ranges
from jaxquant._ptq.roles import Roles, find_roles, is_minor_table
from jaxquant._ptq.rules import check_rules
from jaxquant._ptq.trees import noting_array
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike
from jaxquant._types.suspect import warn
from jaxquant._types.with_activations import with_activations


def quantize_model(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    weights: SchemeLike | Mapping[str, SchemeLike | None] | None = None,
    activations: SchemeLike | None = None,
    method: str = "minmax",
    percentile: float = 99.99,
    data: Iterable[Any] | None = None,
) -> Any:
    """`params` with its weights as `QArray`s, for `quantized(fn)` to run.

    It traces `fn(params, *example_args)`. A weight is an array that reaches a product, a
    convolution or a gather as a matrix or a stack of them. All else passes through, and what was
    tied stays tied. A weight that holds NaN or ±inf is an error.

    Args:
      weights: A scheme for an (out, in) matrix, or `{pattern: scheme}` as for `quantize_tree`.
        The default is `"int8"`. A bare format gets a scale for each output, or under 8 bits for
        each block of 32 inputs. A weight that its scheme does not suit gets `"int8"`. A tied
        embedding keeps 8 bits, in blocks, unless a `Scheme` or a rule of its own asks for fewer.
      activations: As in `matmul`. It is kept with each weight.
      method, percentile: As for `calibrate`, for the weights.
      data: Tuples like `example_args`. The inputs of each matrix then get one static range, that
        of all the data. `"int8"` is then asymmetric.

    >>> def model(params, x):
    ...     return x @ params["w"] + params["b"]
    >>> params = {"w": jnp.ones((64, 8)), "b": jnp.zeros((1, 8))}
    >>> small = jq.quantize_model(model, params, jnp.ones((1, 64)), weights="int4")
    >>> small["w"].scheme, small["b"] is params["b"]
    (Scheme('int4', axis=-2, block_size=32, scale_dtype='float16'), True)
    """
    weights = "int8" if weights is None else weights
    rules = check_rules("weights", weights, for_matrices)
    given = weights if isinstance(weights, Mapping) else {"*": weights}
    setting, is_static = _check_activations(activations, data)
    model = Model(fn, params, example_args)
    arrays = model.matrices()
    uses = model.uses({key: _int8.eval_shape(x) for key, x in arrays.items()})
    roles = find_roles(uses)
    if not roles:
        raise ValueError(
            "`fn(params, *example_args)` uses no float array of `params` as a weight. A weight "
            "must reach a product, a convolution or a gather with no arithmetic done on it, and be "
            "neither a QArray already nor a shape alone."
        )
    total = sum(arrays[key].size for key in roles)
    minor = {key for key in roles if is_minor_table(arrays[key], roles[key], total)}
    asked = {
        key: scheme_for(roles[key], given[rule.pattern], is_default=rule.pattern == "*")
        for key, rule in model.rules_of(roles, rules).items()
        if rule.scheme and not (rule.spares_vectors and key in minor)
    }
    schemes = _with_fallbacks(model, roles, asked, uses)
    model.check_finite(schemes)

    results = {}
    for key in with_progress(schemes, "Quantizing", unit=" weights"):
        path, x = model.leaves[key]
        with noting_array(path, x):
            q = quantize_weight(as_given(path, x), roles[key], schemes[key], method, percentile)
        # Otherwise the float copies of many host arrays would wait in the queue together.
        results[key] = jax.block_until_ready(q)

    multiplied = {k: (q, len(roles[k].stack)) for k, q in results.items() if roles[k].is_multiplied}
    if is_static:
        assert data is not None

        def run(numbered: Mapping[int, QArray], batch: Any) -> Call:
            return model.call({**results, **numbered}, batch)

        batches = with_progress(model.batches(data), "Calibrating", unit=" batches")
        results |= with_static_ranges(multiplied, setting, run, batches)
    elif setting is not None:
        results |= {key: with_activations(q, setting) for key, (q, _) in multiplied.items()}
    return model.tree(results)


@jax.jit
def _int8(x: jax.Array) -> QArray:
    """With one scale, it survives every reshape and slice."""
    return quantize(x, "int8")


def _with_fallbacks(
    model: Model, roles: dict[int, Roles], asked: dict[int, Scheme], uses: dict[int, list[Use]]
) -> dict[int, Scheme]:
    """A scheme does not suit a weight either if the model's moves would cut its groups."""

    def dequantizing(own: list[Use]) -> set[str]:
        return {use.primitive for use in own if use.kind == "dequantized"}

    arrays = model.matrices()
    schemes = {k: s if suits(s, arrays[k], roles[k]) else FALLBACK for k, s in asked.items()}
    while set(schemes.values()) - {FALLBACK}:
        planned = model.uses({k: outline(arrays[k], roles[k], s) for k, s in schemes.items()})
        cut = [key for key, own in planned.items() if dequantizing(own) - dequantizing(uses[key])]
        if all(schemes[key] == FALLBACK for key in cut):
            break
        schemes |= dict.fromkeys(cut, FALLBACK)
    return schemes


def _check_activations(activations: Any, data: Any) -> tuple[Any, bool]:
    """What the weights keep, and whether it takes static ranges."""
    if isinstance(data, jax.Array | np.ndarray | Mapping) or not isinstance(data, Iterable | None):
        raise TypeError(
            f"`data` must be an iterable of tuples like `example_args`, such as `[(x,)]`, but is "
            f"a {type(data).__name__}."
        )
    rule = check_activations(activations).rule
    setting = rule if rule is None or isinstance(rule, Scheme) else "int8"
    if data is None:
        return setting, False
    if setting == "int8":
        return Scheme("int8", symmetric=False), True
    if isinstance(rule, Scheme) and rule.axis is None and rule.block_size is None:
        return rule, True
    warn("`data` is not used: static ranges need `activations` with one scale for each input.")
    return setting, False
