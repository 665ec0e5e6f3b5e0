"""Products without the kernels, as in an exported program, beside float32."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import jax

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contest, Scope
from benchmarks.contenders import jitted
from benchmarks.data import normal

FORMATS = "q4_0", "q8_0", "q4_k", "q5_0", "q6_k", "mxfp4", "nf4", "int8 per output"
# Which stored axis is summed.
LAYOUTS = {"(out, in)": 1, "(in, out)": 0}


class Work(NamedTuple):
    format: str
    layout: str
    rows: int
    activations: str | None = None
    inputs: int = 4096
    outputs: int = 4096

    @property
    def name(self) -> str:
        inputs = f", {self.activations} inputs" if self.activations else ""
        return f"{self.format} {self.layout}, {self.rows}x{self.inputs}x{self.outputs}{inputs}"


def contest(work: Work) -> Contest:
    summed, format = LAYOUTS[work.layout], work.format.removesuffix(" per output")
    scheme = jq.Scheme(format, axis=summed if format == work.format else 1 - summed)
    x, w = normal(work.rows, work.inputs, seed=1), normal(work.inputs, work.outputs)
    with jq.use_backend("auto"):
        q = jq.quantize(w.T if summed else w, scheme)
        values = jq.dequantize(q).T if summed else jq.dequantize(q)

    def ours(x: jax.Array, q: jq.QArray) -> jax.Array:
        return jq.matmul(x, q.T if summed else q, activations=work.activations)

    # The floats are stored as (in, out), which XLA multiplies fastest.
    return Contest({OURS: jitted(ours, x, q), "float32": jitted(jax.numpy.matmul, x, values)})


def cases(scope: Scope) -> Iterator[Case]:
    works = [Work(*each) for each in product(FORMATS, LAYOUTS, (1, 256))]
    for layout in LAYOUTS:
        works += [Work("q4_0", layout, rows) for rows in (2, 4, 16)]
        works += [Work("q4_0", layout, rows, "int8") for rows in (1, 256)]
        works += [Work("q4_0", layout, rows, None, 4001, 4099) for rows in (1, 256)]
    for work in [Work("q4_0", "(out, in)", 1, None, 256, 256)] if scope.quick else works:
        yield Case(work.name, None, partial(contest, work), backend="jax")
