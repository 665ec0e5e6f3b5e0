"""`explain` and `Explanation`."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax

from jaxquant._arguments.paths import is_adapted, is_quantized, unboxed
from jaxquant._interpret.call import Call, argument_of, is_matrix, paths_of
from jaxquant._interpret.foreign import hidden_qarrays, refuse_foreign_models
from jaxquant._interpret.interpreter import Use
from jaxquant._interpret.patterns.matching import Matching
from jaxquant._interpret.tracked import Leaf
from jaxquant._ops.products.activations import check_activations, in_model
from jaxquant._ptq.model import Model
from jaxquant._ptq.stacked_vectors import like_stacked_vectors
from jaxquant._ptq.weights import why_floats
from jaxquant._report.tables import Table, Tabular, printable
from jaxquant._training.find_weights import check_argnums
from jaxquant._training.recipe import RecipeLike, as_recipe
from jaxquant._training.swap import Swapper
from jaxquant._types.scheme import SchemeLike

_WITHOUT_KERNEL = {"lookup": "dequantizes only those rows", "update": "quantizes the new values"}
_NO_USES = "The function uses no QArray of its arguments."


def explain(
    fn: Callable[..., Any],
    *args: Any,
    activations: SchemeLike | None = None,
    recipe: RecipeLike | None = None,
    argnums: int | Sequence[int] | None = None,
) -> Explanation:
    """Shows what `quantized(fn)` does with each `QArray`, and why other matrices stay float.

    Args:
      fn: As for `quantized`.
      *args: Its arguments. It is only traced, so they may be what `jax.eval_shape` gives.
      activations: As for `quantized`.
      recipe: Shows what `fake_quantized(fn, recipe)` does instead.
      argnums: As for `fake_quantized`.

    Returns:
      An `Explanation`, which prints as a table.

    Example:
      >>> params = {"w": jq.quantize(jnp.ones((8, 64)), "mxfp4"), "v": jnp.ones((8, 64))}
      >>> def model(p, x):
      ...     return p["w"] @ x, p["w"] + 1, 2 * p["v"] @ x
      >>> with jq.use_backend("jax"):
      ...     jq.explain(model, params, jnp.ones(64))
      array  shape    operation    runs as                               bits
      w      (8, 64)  dot_general  matmul on jax                         4.25
      w      (8, 64)  add          dequantized: `add` needs its values   4.25
      v      (8, 64)               floats: `mul` needs its values       32.00
      1 of 2 uses is dequantized.
    """
    call, handler = Call(fn, *args), Matching(in_model(check_activations(activations)))
    if recipe is not None and activations is not None:
        raise ValueError("`recipe` says how inputs are quantized, so `activations` must be None.")
    if recipe is None and argnums is not None:
        raise ValueError(f"`argnums` is {argnums!r}, but serves only together with a `recipe`.")
    if not any(map(is_matrix if recipe else is_quantized, call.leaves)):
        refuse_foreign_models(call.leaves)
    if recipe is None:
        uses, floats = call.uses(handler), _floats_beside_qarrays(call)
    else:
        swapper = Swapper(as_recipe(recipe), jax.random.key(0), None)
        uses, floats = swapper.explain(fn, args, check_argnums(argnums))
    vectors = like_stacked_vectors({x.path: x for x in (*floats, *(use.leaf for use in uses))})
    floats = {leaf: why for leaf, why in floats.items() if leaf.path not in vectors}
    return Explanation(uses, "" if uses else hidden_qarrays(call.leaves), floats, _ranks(call))


class Explanation(Tabular):
    """Holds what `explain` found, and shows as a table in a terminal and in a notebook.

    The table has one row for layers whose paths differ only in their numbers.

    Example:
      >>> table = jq.quantize(jnp.ones((8, 64)), "mxfp4")
      >>> (record,) = jq.explain(lambda w, rows: w[rows], table, jnp.arange(2)).records
      >>> record["operation"], record["dequantized"]
      ('gather', False)
    """

    # A pickle may lack these.
    _attention: Sequence[Use] = ()
    _floats: Mapping[Leaf, str] = MappingProxyType({})
    _ranks: Mapping[str, int] = MappingProxyType({})

    def __init__(
        self, uses: Sequence[Use], note: str, floats: Mapping[Leaf, str], ranks: Mapping[str, int]
    ) -> None:
        uses = list(dict.fromkeys(use._replace(inputs=(), outputs=()) for use in uses))
        self._uses = [use for use in uses if use.kind != "attention"]
        self._attention = [use for use in uses if use.kind == "attention"]
        self._note, self._floats, self._ranks = note, floats, ranks

    @property
    def records(self) -> list[dict[str, Any]]:
        """A dict of Python values for each kind of use of each array.

        - `path`, `shape`, `bits_per_value`: The array's. Its bits include its scales.
        - `operation`: The JAX primitive that takes it.
        - `kernel`: The fused product that runs it and its backend, a recipe's formats, or None.
        - `dequantized`: Whether float values are built for it, other than of looked-up rows.
        - `reason`: Why it is dequantized or its codes are copied, or None.
        """
        return [
            {
                "path": use.leaf.path,
                "shape": use.leaf.shape,
                "bits_per_value": use.leaf.bits,
                "operation": use.primitive,
                "kernel": use.kernel,
                "dequantized": use.kind == "dequantized",
                "reason": use.reason,
            }
            for use in self._uses
        ]

    @property
    def attention(self) -> list[dict[str, Any]]:
        """A dict for each place in the code that computes attention, or something like it.

        - `source`: The file, the line and the function of its second product.
        - `kernel`: The fused attention and its backend, or None.
        - `reason`: Why it is not fused, or None.
        """
        return [
            {"source": use.leaf.path, "kernel": use.kernel, "reason": use.reason}
            for use in self._attention
        ]

    @property
    def floats(self) -> dict[str, str]:
        """Why each matrix stays float, by path, in the arguments that hold the weights."""
        return {leaf.path: why for leaf, why in self._floats.items()}

    @property
    def adapters(self) -> dict[str, int]:
        """The rank of each adapter, by the path of its weight."""
        return dict(self._ranks)

    def _table(self) -> Table:
        lines = [(use.leaf, use.primitive, self._runs_as(use)) for use in self._uses]
        lines += [(leaf, "", f"floats: {why}") for leaf, why in self._floats.items()]
        alike = defaultdict(list)
        for leaf, *how in lines:
            cells = str(leaf.shape), *how, f"{leaf.bits:.2f}"
            alike[re.sub(r"\d+", "0", leaf.path), cells].append(leaf.path)
        rows = [list(map(printable, [_name(paths), *cells])) for (_, cells), paths in alike.items()]
        count = sum(use.kind == "dequantized" for use in self._uses)
        note = f"{count} of {len(self._uses)} uses {'is' if count == 1 else 'are'} dequantized."
        header = ["array", "shape", "operation", "runs as", "bits"]
        notes = [(note if self._uses else _NO_USES) + self._note]
        for use in self._attention:
            verdict = f"runs as {use.kernel}" if use.kernel else f"is not fused: {use.reason}"
            notes.append(printable(f"The attention at {use.leaf.path} {verdict}."))
        return Table(header, rows, 4, "\n".join(notes))

    def _runs_as(self, use: Use) -> str:
        how = use.kernel or _WITHOUT_KERNEL.get(use.kind, "dequantized")
        if rank := self._ranks.get(use.leaf.path):
            how += f", with an adapter of rank {rank}"
        return f"{how}: {use.reason}" if use.reason else how


def _floats_beside_qarrays(call: Call) -> dict[Leaf, str]:
    holders = defaultdict(list)
    for i, keys in enumerate(call.keys):
        holders[argument_of(keys)].append(i)
    reasons: dict[int, str] = {}
    for holder, positions in holders.items():
        matrices = [call.leaves[i] for i in positions if is_matrix(call.leaves[i])]
        if {*map(is_quantized, matrices)} == {True, False}:
            model = _model_of(call, 1 + int(str(holder[1])) if holder[1:] else 0)
            why = why_floats(model)
            reasons |= {i: why[k] for i, k in zip(positions, model.keys, strict=True) if k in why}
    paths = paths_of(call, reasons)
    return {Leaf.of(call.leaves[i], i, paths[i]): why for i, why in reasons.items()}


def _model_of(call: Call, place: int) -> Model:
    """The call, with what stands at a place among `(fn, *args)` for its parameters."""
    parts = [call.tree[0], *call.tree[1]]

    def run(params: Any, *others: Any) -> Any:
        return operator.call(*others[:place], params, *others[place:])

    return Model(run, parts.pop(place), tuple(parts))


def _ranks(call: Call) -> dict[str, int]:
    weights = {path: call.leaves[i] for i, path in paths_of(call).items()}
    factors = {path: unboxed(w.up) for path, w in weights.items() if is_adapted(w)}
    return {path: up.shape[-1] for path, up in factors.items() if up is not None}


def _name(paths: list[str]) -> str:
    """One name for paths that differ only in their numbers."""
    parts = zip(*(re.split(r"(\d+)", path) for path in paths), strict=True)
    name = "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
    return f"{name} ({len(paths)})" if len(paths) > 1 else name
