"""`add_quantizers`, `fake_quantize_tree`, `rounding_penalty` and `merge_quantizers`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_array, as_given
from jaxquant._arguments.calibration import check_method
from jaxquant._arguments.nodes import read_whole
from jaxquant._arguments.paths import Keys, is_qarray, path_of
from jaxquant._ops.calibrate.minmax import check_takes_ranges
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.fake_quantize import Estimator
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.products.activations import check_activations
from jaxquant._ptq.batches import as_batch
from jaxquant._ptq.choices import check_weights, find_choices
from jaxquant._ptq.float_layers import refuse_partly_quantized
from jaxquant._ptq.matrices import Roles, as_matrices
from jaxquant._ptq.model import Model
from jaxquant._ptq.trees import calibrate_and_quantize, noting_array
from jaxquant._ptq.weights import find_weights
from jaxquant._training.learned.activations import WithActivations
from jaxquant._training.learned.blank import without_blank_groups
from jaxquant._training.learned.codebook import LearnedCodebook
from jaxquant._training.learned.places import quantizers_of, ready_to_train, with_results
from jaxquant._training.learned.quantizer import Quantizer, Recalibrated
from jaxquant._training.learned.ranges import seen_bounds
from jaxquant._training.learned.rounding import LearnedRounding
from jaxquant._training.learned.scales import LearnedScales
from jaxquant._training.nan_unless import nan_unless
from jaxquant._types.checks import check_choice, check_flag
from jaxquant._types.formats import Codebook
from jaxquant._types.model_schemes import activation_scheme
from jaxquant._types.qarray import QArray, without_activations
from jaxquant._types.scheme import (
    Scheme,
    SchemeLike,
    named_axes,
    refuse_trellis,
    with_axes,
    without_custom_rule,
)

# AdaRound's schedule: the share of the run without a penalty, and the first and last exponent.
_WARM_UP, _FIRST_POWER, _LAST_POWER = 0.2, 20.0, 2.0


def add_quantizers(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    weights: SchemeLike | Mapping[str, SchemeLike | None] | None = None,
    activations: SchemeLike | None = None,
    learn: str | None = "scales",
    ranges: str = "learned",
    method: str = "minmax",
    percentile: float = 99.99,
) -> Any:
    """Puts a quantizer in place of each weight, to be trained as any tree of floats is.

    The weights and their schemes are those that `quantize_model` chooses, and what was tied stays
    tied. A weight that holds NaN or ±inf is an error.

    Args:
      fn: The model, called as `fn(params, *example_args)`. It is run only for static ranges.
      params: Its parameters. A `QArray` among them, as from GPTQ or a checkpoint, gives its
        quantizer the scheme, the codes, the scales and the activations to start from.
      *example_args: Its other arguments, or one `Masked` that holds them.
      weights: As for `quantize_model`, for the float weights. Beside `QArray`s they stay floats by
        default.
      activations: As for `quantize_model`. The model then trains through `quantized(fn)`. A
        `Scheme` with one scale has static ranges, which start as those of `example_args`.
      learn: `"scales"` learns the weights with their scales, zero points and offsets. `"codebook"`
        adds the entries of each scheme that has a codebook. `"rounding"` freezes weights and
        scales, and learns whether each value rounds up or down. None learns the weights alone,
        and calibrates their scales afresh at each step.
      ranges: Static ranges are `"learned"` by their gradient, or `"running"`: only `update_ranges`
        moves them. `"dynamic"` has none, and calibrates each input afresh.
      method, percentile: As for `calibrate`. They give the scales to start from.

    Returns:
      A tree like `params`. `fake_quantize_tree` makes of it the parameters to train with, and
      `merge_quantizers` those to deploy.

    Example:
      >>> def model(params, x):
      ...     return x @ params["w"]
      >>> params, x = {"w": jnp.ones((64, 8))}, jnp.ones((1, 64))
      >>> tree = jq.add_quantizers(model, params, x, weights="int4")
      >>> grads = jax.grad(lambda tree: model(jq.fake_quantize_tree(tree), x).sum())(tree)
      >>> tree = jax.tree.map(lambda leaf, grad: leaf - 1e-3 * grad, tree, grads)
      >>> jq.merge_quantizers(tree)["w"].scheme
      Scheme('int4', axis=-2, block_size=32, scale_dtype='float16')
    """
    if learn is not None:
        check_choice("learn", learn, ("scales", "codebook", "rounding"), "None")
    method, percentile = check_method(method, percentile)
    if learn is None and method != "minmax":
        raise ValueError(
            f"`learn=None` calibrates at each step by the scheme's own rule, so `method` must be "
            f"'minmax', but is {method!r}."
        )
    check_choice("ranges", ranges, ("learned", "running", "dynamic"))
    setting: Any = check_activations(activations).rule
    rules, given = _check_weights(weights)
    example_args = (batch := as_batch(example_args)).arguments
    model = Model(fn, read_whole(params), example_args)
    refuse_partly_quantized(model.leaves, "a quantizer")
    packed = {key: q for key, q in model.packed.items() if is_qarray(q)}
    roles, choices = ({}, {}) if packed and weights is None else find_choices(model, rules, given)
    if packed:
        model = Model(fn, model.tree({k: dequantize(q) for k, q in packed.items()}), example_args)
        roles = find_weights(model).roles
    schemes, starts = {key: own[0] for key, own in choices.items()}, {}
    for key in sorted(packed.keys() & roles.keys()):
        with noting_array(model.path(key), packed[key]):
            schemes[key], starts[key] = _as_start(packed[key], roles[key])
    model.check_finite(schemes)
    _check_learnable(learn, schemes)
    quantizers: dict[int, Any] = dict(packed)
    for key, scheme in schemes.items():
        path, x = model.leaves[key]
        with noting_array(path, x):
            weight, how = as_given(path, x), (roles[key], scheme, learn, method, percentile)
            quantizers[key] = _start(weight, starts.get(key), *how)

    multiplied = {key: roles[key] for key in schemes if roles[key].is_multiplied}
    bounds = {}
    if isinstance(setting, Scheme) and setting.axis is None and ranges != "dynamic":
        check_takes_ranges(setting, "A static range")
        bounds = jax.tree.map(_completed, seen_bounds(model, multiplied, batch))
    for key in multiplied:
        own, q = setting, quantizers[key]
        if own is None and key in packed:
            own, low, high = (spec := packed[key]._input).activations, spec.low, spec.high
            if low is not None and ranges != "dynamic":
                bounds[key] = jnp.stack([low, high]).reshape(2, *low.shape[: len(roles[key].stack)])
        if own == "int8" and _has_codebook(q.scheme):
            own = activation_scheme(own)  # Under the name, a kernel may round the codebook too.
        if own is not None:
            q = WithActivations(quantizer=q, scheme=q.scheme, axes=q.axes, activations=own)
        if key in bounds:
            q = q.starting_at(bounds[key], is_learned=ranges == "learned")
        quantizers[key] = q
    return ready_to_train(model.tree(quantizers))


def fake_quantize_tree(tree: Any, *, estimator: Estimator = "identity", soft: bool = False) -> Any:
    """Computes the float parameters that a tree of quantizers stands for, differentiably.

    Args:
      tree: From `add_quantizers`.
      estimator: The derivative by a weight. `"identity"` is 1 everywhere. `"clipped"` is 0 where
        the weight lies outside the range, as the largest of a block can in MX formats and BitNet. A
        function `slope(v, inside)` is as for `fake_quantize`.
      soft: Lets values whose rounding is learned lie between their two levels, as AdaRound does
        while it trains. Those are not the values that are deployed.

    Returns:
      The model's parameters, with the bits of `dequantize_tree(merge_quantizers(tree))`, except
      that NaN stays NaN. If the tree has `activations`, pass them to `quantized(fn)`.

    Example:
      >>> w = jnp.array([[127, 0.7], [0, 0]])
      >>> tree = jq.add_quantizers(jnp.matmul, w, jnp.ones(2))
      >>> jq.fake_quantize_tree(tree).tolist()
      [[127.0, 1.0], [0.0, 0.0]]
    """
    if not callable(estimator):
        check_choice("estimator", estimator, ("identity", "clipped"), "a function")
    options = estimator, check_flag("soft", soft)
    values = {keys: q.values(*options) for keys, q in quantizers_of(tree).items()}
    # What an NNX model changes as it runs, such as batch statistics, must reach `tree`.
    return with_results(tree, values, shares_rest=True)


def rounding_penalty(tree: Any, progress: ArrayLike) -> jax.Array:
    """Computes AdaRound's term for the loss, which drives each soft value to one of its levels.

    Args:
      tree: From `add_quantizers` with `learn="rounding"`.
      progress: The share of the run that is done, from 0 to 1. It may be traced.

    Returns:
      The mean of `1 - |2h - 1|^b`, where `h` says how far a value lies toward its upper level. It
      is 0 for the first fifth of the run, and then `b` falls from 20 to 2.

    Example:
      >>> w = jnp.array([[127, 0.5], [127, 0.5]])
      >>> tree = jq.add_quantizers(jnp.matmul, w, jnp.ones(2), learn="rounding")
      >>> [round(float(jq.rounding_penalty(tree, progress)), 3) for progress in (0.1, 1.0)]
      [0.0, 0.5]
    """
    own = (getattr(q, "of_weight", q) for q in quantizers_of(tree).values())
    learned = [q for q in own if isinstance(q, LearnedRounding)]
    if not learned:
        raise ValueError("`tree` learns no rounding. Pass `learn='rounding'` to `add_quantizers`.")
    done = as_array("progress", progress)
    if done.ndim or not (isinstance(progress, jax.Array) or 0 <= progress <= 1):  # type: ignore[operator]
        raise ValueError(f"`progress` must be one number from 0 to 1, but is {progress!r}.")
    return _penalty(learned, jnp.asarray(done, jnp.float32))


def merge_quantizers(tree: Any) -> Any:
    """Turns each quantizer into the `QArray` to deploy.

    NaN or ±inf in a quantizer is an error, and under `jit` makes its whole weight NaN. A learned
    codebook is static data, so it is merged outside `jit`.

    Args:
      tree: From `add_quantizers`.

    Returns:
      A tree laid out as by `quantize_model`, with the values of `fake_quantize_tree(tree)`, bit
      for bit.

    Example:
      >>> tree = jq.add_quantizers(jnp.matmul, jnp.ones((8, 64)), jnp.ones(64), weights="q4_0")
      >>> jq.merge_quantizers(tree)
      QArray(float32[8,64], Scheme('q4_0'), 288 bytes)
    """
    merged = {keys: _merged(keys, q) for keys, q in quantizers_of(tree).items()}
    return with_results(tree, merged, shares_rest=False)


def _as_start(q: QArray, roles: Roles) -> tuple[Scheme, QArray]:
    """The scheme of its matrices, and those matrices as `quantize` would store them."""
    if q._input.transform:
        raise ValueError(
            f"The columns of {q} are {q._input.transform}, which a quantizer cannot keep. Start "
            f"from `jaxquant.dequantize_tree(params)`."
        )
    matrices = as_matrices(without_activations(q), roles)
    groups = named_axes(matrices.scheme, matrices.ndim)
    scheme = with_axes(matrices.scheme, {axis: n for axis, n in groups.items() if axis >= -2})
    stacked = dataclasses.replace(scheme, batch_dims=len(roles.stack))
    like = jax.eval_shape(partial(quantize, scheme=stacked), matrices)
    start = quantize(dequantize(matrices, jnp.float32), stacked, matrices.params).astype(q.dtype)
    if len({jax.tree.structure(start), jax.tree.structure(like)}) > 1:
        raise ValueError(f"{q} has parameters that its scheme does not calibrate or learn.")
    return scheme, jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), start, like)


@jax.jit
def _completed(bounds: jax.Array) -> jax.Array:
    """A matrix that saw no data takes the widest range of its stack, or else ±1."""
    low, high = jnp.nanmin(bounds[0]), jnp.nanmax(bounds[1])
    widest = jnp.nan_to_num(low, nan=-1), jnp.nan_to_num(high, nan=1)
    return jnp.stack(
        [jnp.where(jnp.isnan(x), end, x) for x, end in zip(bounds, widest, strict=True)]
    )


@partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _start(
    x: jax.Array,
    q: QArray | None,
    roles: Roles,
    scheme: Scheme,
    learn: str | None,
    method: str,
    percentile: float,
) -> Quantizer:
    """`q` has the quantized matrices of `x`, unless they are yet to be calibrated."""
    scheme = dataclasses.replace(scheme, batch_dims=len(roles.stack))
    axes = roles.stack, roles.outputs, roles.inputs
    fields: dict[str, Any] = {"weight": x, "scheme": scheme, "axes": axes}
    if learn is None:
        return Recalibrated(**fields)
    if q is None:
        matrices = as_matrices(x, roles)
        matrices = matrices if learn == "rounding" else without_blank_groups(matrices, scheme)
        q = calibrate_and_quantize(matrices, scheme, method, percentile)
    fields["scheme"] = without_custom_rule(scheme)
    if learn == "rounding":
        return LearnedRounding.starting_at(q, **fields)
    if learn == "codebook" and _has_codebook(scheme):
        moves = jnp.zeros(len(scheme.values), jnp.float32)
        return LearnedCodebook.starting_at(q, moves=moves, **fields)
    return LearnedScales.starting_at(q, **fields)


@jax.jit
def _penalty(learned: list[LearnedRounding], progress: jax.Array) -> jax.Array:
    annealed = jnp.clip((progress - _WARM_UP) / (1 - _WARM_UP), 0, 1)
    power = _FIRST_POWER + (_LAST_POWER - _FIRST_POWER) * annealed
    total = sum(jnp.sum(1 - jnp.abs(2 * q.shares - 1) ** power) for q in learned)
    return jnp.where(progress < _WARM_UP, 0, total / float(sum(q.logits.size for q in learned)))


def _has_codebook(scheme: Scheme) -> bool:
    return isinstance(scheme._code_format, Codebook)


def _check_weights(weights: Any) -> Any:
    given = weights.values() if isinstance(weights, Mapping) else [weights]
    if any(isinstance(scheme, list | tuple) for scheme in given):
        raise TypeError(
            f"`weights` must be a scheme or a dict of patterns and schemes, but is {weights!r}."
        )
    return check_weights(weights, has_budget=False)


def _check_learnable(learn: str | None, schemes: dict[int, Scheme]) -> None:
    for scheme in schemes.values():
        refuse_trellis("weights", scheme)
    used = ", ".join(map(str, dict.fromkeys(schemes.values()))) or "none"
    if learn == "codebook" and not any(map(_has_codebook, schemes.values())):
        raise ValueError(
            f"`learn='codebook'` needs `weights` with a table to start from, such as 'nf4' or a "
            f"`Codebook`, but the weights' schemes are {used}."
        )
    if learn == "rounding" and any(scheme._code_format.bits > 16 for scheme in schemes.values()):
        raise ValueError(
            f"`learn='rounding'` needs codes of up to 16 bits, but the weights' schemes are {used}."
        )


def _merged(keys: Keys, q: Quantizer) -> QArray:
    is_finite, is_intact = _soundness(q)
    if isinstance(is_finite, jax.core.Tracer):
        return nan_unless(is_finite & is_intact, q.merged())
    if not is_finite:
        raise ValueError(
            f"The quantizer at {path_of(keys)!r} holds NaN or ±inf, so its training diverged."
        )
    if not is_intact:
        raise ValueError(
            f"The frozen part of the quantizer at {path_of(keys)!r} has changed. It withstands "
            f"optimizers and weight decay, but not pruning or a sum of unlike trees."
        )
    return q.merged()


@jax.jit
def _soundness(q: Quantizer) -> tuple[jax.Array, jax.Array | bool]:
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(q)]).all()
    return is_finite, q.is_intact()
