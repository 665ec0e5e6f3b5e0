"""`explain` and `Explanation`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jaxquant._arguments.paths import is_qarray, is_quantized, path_of
from jaxquant._interpret.call import Call
from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Use
from jaxquant._ops.products.activations import check_activations, in_model
from jaxquant._report.tables import Table, printable
from jaxquant._types.scheme import SchemeLike

_WITHOUT_KERNEL = {"lookup": "dequantizes only those rows", "update": "quantizes the new values"}
_NO_USES = "The function uses no QArray of its arguments."


def explain(
    fn: Callable[..., Any], *args: Any, activations: SchemeLike | None = None
) -> "Explanation":
    """What `quantized(fn, activations=activations)(*args)` does with each `QArray`.

    It only traces, so the arguments may be what `jax.eval_shape` gives.

    >>> params = {"w": jq.quantize(jnp.ones((8, 64)), "mxfp4")}
    >>> with jq.use_backend("jax"):
    ...     jq.explain(lambda p, x: (p["w"] @ x, p["w"] + 1), params, jnp.ones(64))
    array  shape    operation    runs as                              bits
    w      (8, 64)  dot_general  matmul on jax                        4.25
    w      (8, 64)  add          dequantized: `add` needs its values  4.25
    1 of 2 uses is dequantized.
    """
    call = Call(fn, *args)
    handler = Fused(in_model(check_activations(activations)))
    return Explanation(call.uses(handler), _note_on_floats(call))


class Explanation:
    """What `explain` found. It shows as a table, in a terminal and in a notebook.

    The table has one row for layers whose paths differ only in their numbers. `.records` has a
    dict of Python values for each kind of use of each array:

    - `path`, `shape`, `bits_per_value`: The array's. Its bits include its scales.
    - `operation`: The JAX primitive that takes it.
    - `kernel`: The fused product that runs it, and on which backend, or None.
    - `dequantized`: Whether float values are built for it, other than of rows that are looked up.
    - `reason`: Why it is dequantized or its codes are copied, or None.

    >>> table = jq.quantize(jnp.ones((8, 64)), "mxfp4")
    >>> (record,) = jq.explain(lambda w, rows: w[rows], table, jnp.arange(2)).records
    >>> record["operation"], record["dequantized"]
    ('gather', False)
    """

    def __init__(self, uses: Sequence[Use], note: str = "") -> None:
        self._note = note
        self._uses = list(dict.fromkeys(use._replace(inputs=(), outputs=()) for use in uses))

    @property
    def records(self) -> list[dict[str, Any]]:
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

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        alike = defaultdict(list)
        for use in self._uses:
            cells = str(use.leaf.shape), use.primitive, _runs_as(use), f"{use.leaf.bits:.2f}"
            alike[re.sub(r"\d+", "0", use.leaf.path), cells].append(use.leaf.path)
        rows = [[_name(paths), *cells] for (_, cells), paths in alike.items()]
        count = sum(use.kind == "dequantized" for use in self._uses)
        note = f"{count} of {len(self._uses)} uses {'is' if count == 1 else 'are'} dequantized."
        header = ["array", "shape", "operation", "runs as", "bits"]
        rows = [list(map(printable, row)) for row in rows]
        return Table(header, rows, 4, note + self._note if self._uses else _NO_USES)


def _note_on_floats(call: Call) -> str:
    """Weights that were never quantized have no uses to show, but their bytes do."""
    leaves = dict(zip(call.keys, call.leaves, strict=True))
    trees = {keys[:2] for keys, leaf in leaves.items() if is_qarray(leaf)}
    floats = {
        path_of(keys[2:]): leaf.size * leaf.dtype.itemsize
        for keys, leaf in leaves.items()
        if keys[:2] in trees and not is_quantized(leaf) and getattr(leaf, "ndim", 0) > 1
    }
    packed = sum(leaf.nbytes for leaf in call.leaves if is_qarray(leaf))
    if sum(floats.values()) <= packed:
        return ""
    largest = max(floats, key=floats.__getitem__)
    return f" Plain arrays beside them take more bytes than they do. The largest is {largest!r}."


def _runs_as(use: Use) -> str:
    how = use.kernel or _WITHOUT_KERNEL.get(use.kind, "dequantized")
    return f"{how}: {use.reason}" if use.reason else how


def _name(paths: list[str]) -> str:
    """One name for paths that differ only in their numbers."""
    parts = zip(*(re.split(r"(\d+)", path) for path in paths), strict=True)
    name = "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
    return f"{name} ({len(paths)})" if len(paths) > 1 else name
