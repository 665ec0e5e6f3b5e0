"""`compare`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.nodes import find_nodes, read_whole
from jaxquant._arguments.paths import is_adapted, is_qarray
from jaxquant._interpret.call import Call
from jaxquant._interpret.fused import Fused
from jaxquant._ops.products.activations import check_activations, in_model
from jaxquant._ptq.batches import check_data
from jaxquant._ptq.layerwise import Layers, Matrix, Programs, visit_layers
from jaxquant._ptq.losses import Loss, check_loss
from jaxquant._ptq.masks import Masked
from jaxquant._ptq.model import Model, with_keywords
from jaxquant._ptq.moments import Statistics
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.weights import find_weights
from jaxquant._report.attribution import Attribution
from jaxquant._report.changes import Change, aligned, base_of, find_changes
from jaxquant._report.comparison import Comparison
from jaxquant._report.records import Channels, Layer, LayerRecord, decibels
from jaxquant._training.learned.quantizer import Quantizer
from jaxquant._training.learned.trees import merge_quantizers
from jaxquant._types.partly_quantized import has_float_layers
from jaxquant._types.scheme import SchemeLike, spelled

# The inputs of layers are gathered for so many batches together, which are held meanwhile.
_BATCHES_AT_ONCE = 16


def compare(
    fn: Callable[..., Any],
    params: Any,
    quantized_params: Any,
    data: Iterable[Any],
    *,
    activations: SchemeLike | None = None,
    loss: Loss | None = None,
) -> Comparison:
    """Measures how far a quantized model's output is from the float model's, and by which layers.

    It runs `fn(params, *batch)` and `quantized(fn)(quantized_params, *batch)`. One backward pass a
    batch splits the loss among the matrices. Those that no gradient reaches, as in a `while_loop`,
    are quantized one at a time instead, at a forward pass each.

    Args:
      fn: The model, as a function of its parameters and its inputs.
      params: The float parameters.
      quantized_params: A tree like `params`, from anywhere. It may hold adapters or quantizers.
        Floats that differ count as layers too.
      data: Tuples of the arguments that follow the parameters, or `Masked` ones. It is read once,
        and not kept. Each may end in a dict of keyword inputs, as for `quantize_model`.
      activations: As for `quantized`.
      loss: `"kl"` is the mean KL divergence of the first output's softmax, and `"mse"` the mean
        squared error of all outputs. The default is `"mse"`, unless `fn` returns one score for
        each row of its embedding, as a language model does. Give `"kl"` for a classifier. A
        function `loss(exact, outputs)` gets both models' results for a batch, and returns a scalar.

    Returns:
      A `Comparison`, which prints as a table.

    Example:
      >>> def model(params, x):
      ...     return x @ params["fine"] + x @ params["coarse"]
      >>> w = jnp.array([[1.0, 0.0], [0.375, 1.0]])
      >>> small = {"fine": jq.quantize(w, "int8", 1 / 8), "coarse": jq.quantize(w, "int2", 1.0)}
      >>> comparison = jq.compare(model, {"fine": w, "coarse": w}, small, [(jnp.eye(2),)])
      >>> comparison.loss
      0.03515625
      >>> {record["layer"]: round(record["share"], 3) for record in comparison.records}
      {'coarse': 1.0, 'fine': 0.0}
    """
    handler = Fused(in_model(check_activations(activations)))
    loss = check_loss(loss)
    params, quantized_params = read_whole(params), read_whole(quantized_params)
    if find_nodes(quantized_params, lambda node: isinstance(node, Quantizer)):
        quantized_params = merge_quantizers(quantized_params)
    example, data = _with_example(data, (params, quantized_params))
    params = aligned(params, quantized_params)
    fn = _taking(fn, params, example)
    model = Model(fn, params, example)
    quantized = Model(fn, quantized_params, example)
    weights = find_weights(model)
    changes = find_changes(model, quantized, weights.roles)
    attribution = Attribution(model, quantized, changes, handler, loss or weights.default_loss)
    inputs = _Inputs(model, changes)
    batches = model.batches(data)
    while group := list(itertools.islice(batches, _BATCHES_AT_ONCE)):
        for batch in with_progress(group, "Comparing", unit=" batches"):
            attribution.add(batch)
        inputs.add(group)
        del group, batch

    count, name = attribution.count, attribution.loss_name
    if not count:
        raise ValueError("`data` is nothing but padding.")
    return Comparison(
        [layer for key in changes for layer in _layers(key, changes[key], attribution, inputs)],
        loss_name=name,
        loss=attribution.loss / count,
        agreement=attribution.agreement / count if name == "kl" else None,
        from_activations=attribution.activations / count,
    )


class _Inputs:
    """The float model's inputs to each matrix, by channel."""

    def __init__(self, model: Model, changes: Mapping[int, Change]) -> None:
        roles = {key: c.roles for key, c in changes.items() if c.roles and c.roles.is_multiplied}
        self._layers = Layers(model, roles)
        self._programs = Programs(self._layers)
        self._sums: dict[Matrix, tuple[float, Any]] = {}

    def add(self, batches: Sequence[Any]) -> None:
        if self._layers.matrices:
            visit_layers(self._layers, batches, self._visit, carries=False, programs=self._programs)

    def mean_squares(self, matrix: Matrix) -> np.ndarray | None:
        count, squares = self._sums.get(matrix, (0, None))
        return squares / count if count else None

    def _visit(self, matrix: Matrix, _: jax.Array, moments: Statistics) -> None:
        count, squares = self._sums.get(matrix, (0, 0))
        squares = squares + np.asarray(moments.diagonal, np.float64)
        self._sums[matrix] = count + float(moments.count), squares


def _with_example(data: Any, trees: Any) -> tuple[tuple[Any, ...], Iterator[Any]]:
    """The arguments of the first batch, and all of the batches."""
    check_data(data)
    batches = iter(data)
    if not (first := list(itertools.islice(batches, 1))):
        raise ValueError("`data` is empty, but must hold at least one batch.")
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((first, trees))):
        raise TypeError("`compare` reads its results on the host. Call it outside `jax.jit`.")
    own = first[0].arguments if isinstance(first[0], Masked) else first[0]
    example = own if isinstance(own, tuple | list) else [own]
    return tuple(example), itertools.chain(first, batches)


def _taking(fn: Callable[..., Any], params: Any, example: tuple[Any, ...]) -> Callable[..., Any]:
    """A dict at the end holds keywords, as for `quantize_model`, if `fn` takes it only as those."""
    if not (example and isinstance(example[-1], Mapping)):
        return fn
    try:
        Call(fn, params, *example).trace()
    except Exception as error:  # A model may raise anything over an argument of the wrong kind.
        try:
            Call(fn, params, *example[:-1], **example[-1]).trace()
        except Exception as other:
            error.add_note(f"With the batch's last dict as keywords, `fn` raises {other!r}.")
            raise error from None
        return partial(with_keywords, fn)
    return fn


def _layers(key: int, change: Change, attribution: Attribution, inputs: _Inputs) -> Iterator[Layer]:
    base, size = base_of(change.stored), change.before.size // len(change.signal)
    scheme = spelled(base.scheme, base.ndim) if is_qarray(base) else base.dtype.name
    factors = jax.tree.leaves(change.stored) if is_adapted(change.stored) else []
    scheme += " with an adapter" * bool(factors)
    bits = 8 * sum(part.nbytes for part in (base, *factors)) / base.size
    stack = [length for length in change.stack_shape if length > 1]
    forms = [(scheme, bits)] * len(change.signal)
    if has_float_layers(change.stored):
        for number in np.flatnonzero(np.any(change.stored.where, 0)).tolist():
            forms[number] = base.dtype.name, bits + 8 * base.dtype.itemsize
    for number, (index, (scheme, bits)) in enumerate(zip(np.ndindex(*stack), forms, strict=True)):
        part, noise = float(attribution.parts[key][number]), change.noise[number]
        squares, channels = inputs.mean_squares(Matrix(key, number)), None
        if squares is not None:
            channels = _channels(squares, noise, outputs=size // noise.size)
        record = LayerRecord(
            layer=f"{change.path or 'params'}{list(index) or ''}",
            path=change.path,
            index=index,
            scheme=scheme,
            size=size,
            bits_per_value=bits,
            sqnr_db=decibels(float(change.signal[number]), float(noise.sum())),
            input_peak=math.nan if channels is None else _peak(channels["input_rms"]),
            loss=part / attribution.count,
            share=part / attribution.loss if attribution.loss else 0.0,
            method="alone" if key in attribution.alone else "gradient",
        )
        yield Layer(record, channels)


def _channels(squares: np.ndarray, noise: np.ndarray, outputs: int) -> Channels:
    errors = noise / outputs
    return Channels(
        input_rms=np.sqrt(squares), weight_error=np.sqrt(errors), output_error=squares * errors
    )


def _peak(sizes: np.ndarray) -> float:
    """Channels that are always zero would pull the median down to it."""
    live = sizes[sizes > 0]
    return float(live.max() / np.median(live)) if live.size else math.nan
