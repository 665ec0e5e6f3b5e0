"""`quantize_model`."""

from __future__ import annotations

import itertools
import math
import numbers
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.arrays import as_given
from jaxquant._arguments.calibration import check_method, warn_of_unused_percentile
from jaxquant._ops.products.activations import check_activations
from jaxquant._ptq.batches import Batch, check_data
from jaxquant._ptq.budget import within_budget
from jaxquant._ptq.choices import check_weights, find_choices
from jaxquant._ptq.fitting import fitted
from jaxquant._ptq.float_layers import bytes_of_float_layers, split_layer_rules, with_float_layers
from jaxquant._ptq.gptq import gptq
from jaxquant._ptq.importance import weighted_mse
from jaxquant._ptq.journal import Journal, check_resume
from jaxquant._ptq.losses import LOSSES
from jaxquant._ptq.matrices import Roles, quantize_weight, template
from jaxquant._ptq.methods import CustomMethod, Method
from jaxquant._ptq.model import Model, with_keywords
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.ranges import bytes_of_ranges, with_static_ranges
from jaxquant._ptq.rotations import find_rotations, keys_to_rotate
from jaxquant._ptq.shards import sharded_like
from jaxquant._ptq.targets import TARGETS, check_target_activations
from jaxquant._ptq.trees import calibrate_and_quantize, noting_array
from jaxquant._ptq.weights import find_weights
from jaxquant._training.forward_pass import forward_pass
from jaxquant._training.recipe import RecipeLike, as_recipe
from jaxquant._types.checks import check_choice, check_flag
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray, with_activations
from jaxquant._types.scheme import Scheme, SchemeLike
from jaxquant._types.suspect import warn

Choice = SchemeLike | Sequence[SchemeLike]

_UNUSED_DATA = (
    "`data` is not used. It serves `bits`, a trellis, the methods 'mse' and 'gptq', and static "
    "ranges, which take a `Scheme` with one scale for `activations`, such as "
    "`Scheme('int8', symmetric=False)`."
)


def quantize_model(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    weights: Choice | Mapping[str, Choice | None] | None = None,
    bits: float | None = None,
    activations: SchemeLike | None = None,
    recipe: RecipeLike | None = None,
    spread_outliers: bool = False,
    method: str | Method = "minmax",
    percentile: float = 99.99,
    data: Iterable[Any] | None = None,
    loss: str | None = None,
    target: str | None = None,
    resume: str | os.PathLike[str] | None = None,
    **example_kwargs: Any,
) -> Any:
    """Quantizes the weights of a model, for `quantized(fn)` to run.

    It traces `fn(params, *example_args)`. A weight is an array that reaches a product, a
    convolution or a gather as a matrix or a stack of them. All else passes through, and what was
    tied stays tied. A weight that holds NaN or ±inf is an error, or if it is traced, gives NaN. One
    warning names the arrays that do not get what `weights` asks for.

    Args:
      fn: The model, as a function of its parameters and its inputs.
      params: Any pytree, such as a dict or a module of Equinox or NNX. A `Checkpoint` is read a
        tensor at a time, so the float model need not fit in memory. `fn` gets it as a dict.
      *example_args: Inputs to trace `fn` with.
      weights: A scheme for an (out, in) matrix, or `{pattern: scheme}` as for `quantize_tree`.
        The default is `"int8"`. A bare format gets a scale for each output, or under 8 bits for
        each block of 32 inputs. Blocks that would be cut are halved, and a weight that none suit
        gets `"int8"`. A tied embedding keeps 8 bits, in blocks, unless a `Scheme` or a rule of its
        own asks for fewer. A rule such as `"blocks/up[3]": None` keeps one layer of a stack in
        floats. A weight that may get a trellis is first rotated, as under `spread_outliers`.
        Filters and routed experts cannot be, so `"minmax"` finds their scales as `"mse"` does.
      bits: The most bits a value that all float arrays may take, scales included. Each weight gets
        the scheme that serves the model best, of GGUF's types or of a list in `weights`.
      activations: As in `matmul`, but a `Scheme` for the rows of a (rows, in) matrix follows the
        rows of any input, as in a `Recipe`. It is kept with each weight.
      recipe: In place of those three: `quantized(fn)` then computes the forward pass of
        `fake_quantized(fn, recipe)`, if `method` is the default. A weight for which it cannot is
        an error, and lookups read floats, as in training.
      spread_outliers: Smooths and rotates the inputs of products before `activations` rounds
        them, and the weights to match. It needs `data`.
      method: As for `calibrate`, or with `data`: `"mse"` weights each error by its input's size,
        and `"gptq"` lets weights and layers make up for each other's errors. A function
        `method(weight, statistics, scheme)` gets each (out, in) matrix in float32 with the
        `Statistics` of its inputs, and returns its `QArray`, as `gptq` does.
      percentile: As for `calibrate`.
      data: Tuples like `example_args`, or `Masked` ones. If `activations` is a `Scheme` with one
        scale, the inputs of each matrix get a static range from it.
      loss: What `bits` keeps small: `"kl"` for logits, or `"mse"`. The default is `"mse"`, unless
        `fn` returns one score for each row of its embedding.
      target: `"gguf"` or `"compressed-tensors"` keeps the result to what `save_checkpoint` can
        write in that format. What cannot be written is refused before the work starts.
      resume: A folder that keeps each finished matrix. A call with the same model, data and
        settings goes on from there, and has the same result. It is removed on success.
      **example_kwargs: Keyword inputs of `fn`. Each batch of `data` then ends in a dict of them.
        Positions at which `attention_mask` is 0 do not count, as in `Masked`.

    Returns:
      A tree like `params`, with a `QArray` in place of each weight.

    Example:
      >>> def model(params, x):
      ...     return x @ params["w"] + params["b"]
      >>> params = {"w": jnp.ones((64, 8)), "b": jnp.zeros((1, 8))}
      >>> small = jq.quantize_model(model, params, jnp.ones((1, 64)), weights="int4")
      >>> small["w"].scheme, small["b"] is params["b"]
      (Scheme('int4', axis=-2, block_size=32, scale_dtype='float16'), True)
    """
    method, percentile = _check_method(method, percentile, data)
    _check_bits(bits)
    if recipe is not None and (spread_outliers or (weights, bits, activations) != (None,) * 3):
        raise ValueError(
            "`recipe` sets all schemes, so leave out `weights`, `bits`, `activations` and "
            "`spread_outliers`."
        )
    loss = loss if loss is None else check_choice("loss", loss, LOSSES)
    folder = check_resume(resume)
    if target is not None:
        target = check_choice("target", target, TARGETS)
        check_target_activations(target, activations, spread_outliers)
    rules, given = check_weights(weights, bits is not None, target)
    if check_flag("spread_outliers", spread_outliers) and (data is None or activations is None):
        raise ValueError("`spread_outliers` needs `activations`, and `data` to find them in.")
    fixed_by = "bits" if bits is not None else "target" if target else "recipe" if recipe else None
    rounding, reads_hessian = _as_function(method, percentile, fixed_by)
    setting: Any = check_activations(activations).rule
    is_static = data is not None and _takes_static_ranges(setting)
    if example_kwargs:
        fn, example_args = partial(with_keywords, fn), (*example_args, example_kwargs)
    model = Model(fn, params, example_args, may_be_lazy=True)
    found = find_weights(model)
    rules, float_layers = split_layer_rules(model, found.roles, rules)
    if recipe is None:
        (roles, choices), trained = find_choices(model, rules, given, found, target), {}
    else:
        roles, trained = found.roles, forward_pass(model, found.roles, as_recipe(recipe), target)
        choices = {key: [forward.weights] for key, forward in trained.items()}
    float_layers = {key: own for key, own in float_layers.items() if key in choices}
    if float_layers and target:
        raise ValueError("`target` cannot take a stack with float layers.")
    loss = loss or found.default_loss
    multiplied = {key: roles[key] for key in choices if roles[key].is_multiplied}
    to_rotate = keys_to_rotate(roles, choices, spread_outliers)
    is_fitted = bool(to_rotate) or reads_hessian or (data is not None and method == "mse")
    if data is not None and not (is_fitted or is_static or bits is not None):
        warn(_UNUSED_DATA)
    model.check_finite(choices)
    batches: Any = model.batches([example_args] if data is None else data)
    if folder or bits is not None or (is_fitted and is_static):
        batches = list(batches)
    settings = choices, float_layers, trained, bits, method, percentile, loss, activations
    inputs = _inputs(model, batches, (*settings, spread_outliers, data is None))
    if isinstance(rounding, CustomMethod):
        inputs = itertools.chain(rounding.programs(model, roles, choices), inputs)
    journal = Journal(folder, inputs)

    schemes = {key: own[0] for key, own in choices.items()}
    rotations, on_data = {}, model
    if to_rotate and data is not None:
        first = next(rest := iter(batches))
        batches = batches if isinstance(batches, list) else itertools.chain([first], rest)
        # In an example of one token, an expert would pass for a layer of a stack.
        on_data = Model(fn, params, first.arguments, may_be_lazy=True)
    if to_rotate:
        trials = {key: choices[key] for key in to_rotate}
        rotations = find_rotations(on_data, roles, trials, spread_outliers)
    if bits is not None:
        added = sum(rotation.nbytes for rotation in rotations.values())
        added += bytes_of_float_layers(model, roles, float_layers)
        added += is_static * bytes_of_ranges(model, multiplied)
        if kept := journal.get("schemes"):
            schemes = {key: choices[key][i] for key, i in kept[1]["chosen"]}
        else:
            schemes = within_budget(
                model, roles, choices, rotations, bits, batches, loss, rounding is gptq, added
            )
            journal.put("schemes", chosen=[(k, choices[k].index(s)) for k, s in schemes.items()])
    if is_fitted:
        seen, methods = None if data is None else batches, dict.fromkeys(schemes, rounding)
        if method == "minmax":
            methods |= dict.fromkeys(_unrotated_trellises(schemes, rotations), weighted_mse)
        results = fitted(
            model, roles, schemes, seen, rotations, methods, reads_hessian, float_layers, journal
        )
    else:
        casts = {key: dtype for key, forward in trained.items() for dtype in forward.casts}
        results = _each_by_itself(model, roles, schemes, casts, str(method), percentile, journal)

    if is_static:
        batches = with_progress(batches, "Finding ranges", unit=" batches")
        results |= with_static_ranges(model, results, multiplied, setting, batches)
    elif setting is not None:
        results |= {key: with_activations(results[key], setting) for key in multiplied}
    for key, forward in trained.items():
        if forward.activations:
            results[key] = with_activations(results[key], forward.activations)
    results = {key: sharded_like(q, model.array(key)) for key, q in results.items()}
    for key, own in float_layers.items():
        results[key] = with_float_layers(results[key], model.read(key), roles[key], tuple(own))
    tied = {
        key: PartlyQuantized(results[key], None, jnp.asarray(model.read(key)))
        for key, forward in trained.items()
        if forward.is_looked_up
    }
    tree = model.tree(model.read_all_but(results) | results | tied)
    journal.remove()
    return tree


def _inputs(model: Model, batches: Iterable[Batch], settings: Any) -> Iterator[Any]:
    """All that the result depends on."""
    if model.spans_processes:
        raise ValueError("`resume` serves one process, but the model is sharded over several.")
    yield jax.__version__, settings
    yield from model.contents()
    yield from ((batch.arguments, batch.mask) for batch in batches)


def _unrotated_trellises(schemes: Mapping[int, Scheme], rotated: Container[int]) -> list[int]:
    """Their default scale suits a bell shape. It would clip the outliers that these still have."""
    return [
        key
        for key, scheme in schemes.items()
        if scheme._is_trellis and scheme.scale_rule == "absmean" and key not in rotated
    ]


def _each_by_itself(
    model: Model,
    roles: dict[int, Roles],
    schemes: dict[int, Scheme],
    casts: dict[int, Any],
    method: str,
    percentile: float,
    journal: Journal,
) -> dict[int, QArray]:
    results = {}
    for key in with_progress(schemes, "Quantizing", unit=" weights"):
        path, x = model.leaves[key]
        if kept := journal.get(str(key), partial(template, x, roles[key], schemes[key])):
            results[key] = kept[0]
            continue
        with noting_array(path, x):
            weight, is_unchecked = as_given(path, model.read(key)), isinstance(x, jax.core.Tracer)
            if key in casts:
                weight = jnp.asarray(weight).astype(casts[key]).astype(jnp.result_type(weight))
            q = quantize_weight(weight, roles[key], schemes[key], method, percentile, is_unchecked)
        # Otherwise the float copies of many host arrays would wait in the queue together.
        results[key] = jax.block_until_ready(q)
        journal.put(str(key), q)
        del weight
    return results


def _as_function(method: Any, percentile: float, fixed_by: str | None) -> tuple[Method, bool]:
    """What rounds each matrix, and whether it reads more of the Hessian than its diagonal."""
    if method in ("gptq", gptq):
        return gptq, True
    if callable(method):
        return CustomMethod(method, fixed_by), True
    if method == "mse":
        return weighted_mse, False
    return lambda w, _, s: calibrate_and_quantize(jnp.float32(w), s, method, percentile), False


def _check_method(method: Any, percentile: float, data: Any) -> tuple[Any, float]:
    if callable(method):
        warn_of_unused_percentile(method, percentile)
    else:
        method, percentile = check_method(method, percentile, "gptq")
    if data is None and method in ("gptq", gptq):
        raise ValueError(f"`method={method!r}` needs `data`, such as `[example_args]`.")
    if data is not None:
        check_data(data)
    return method, percentile


def _check_bits(bits: Any) -> None:
    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, numbers.Real)):
        raise TypeError(f"`bits` must be None or a Python number, but is {bits!r}.")
    if bits is not None and not 0 < float(bits) < math.inf:
        raise ValueError(f"`bits` must be positive and finite, but is {bits}.")


def _takes_static_ranges(setting: Any) -> bool:
    return isinstance(setting, Scheme) and setting.axis is None and not callable(setting.scale_rule)
