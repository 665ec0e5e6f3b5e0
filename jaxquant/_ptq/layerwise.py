"""Runs a model on data a product at a time, and quantizes each matrix once its inputs are known."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.dequantize import dequantize
from jaxquant._interpret.interpreter import Interpreter, Settings
from jaxquant._interpret.stages import Staged
from jaxquant._ptq.matrices import as_matrices, from_matrices, quantize_weight
from jaxquant._ptq.models import Model
from jaxquant._ptq.moments import Moments, Seen, add_moments
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.roles import Roles
from jaxquant._ptq.spill import Spill, SpilledDict, return_freed_memory
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.with_activations import with_activations

# The interpreter follows QArrays, and these hold a float32 to 2^-31 of the largest one.
_LOSSLESS = Scheme("int32", scale_dtype="float8_e8m0fnu", scale_rule="ceil")
_STAGES_BETWEEN_TRIMS = 8


class Matrix(NamedTuple):
    key: int  # Of its weight.
    layer: int  # Its place in that weight's stack.


# Is given a matrix, its floats and its inputs' moments. It may return what is to replace them.
Visit = Callable[[Matrix, jax.Array, Moments], QArray | None]


class Layers:
    """The matrices of some weights, as floats and as they are quantized."""

    def __init__(self, model: Model, roles: Mapping[int, Roles]) -> None:
        self.model, self.roles = model, roles
        self.stacks = {key: r.as_matrices(model.array(key).shape)[:-2] for key, r in roles.items()}
        self.matrices = [
            Matrix(key, layer) for key in roles for layer in range(math.prod(self.stacks[key]))
        ]
        self.done: dict[Matrix, QArray] = {}

    def floats(self, matrix: Matrix) -> jax.Array:
        return _matrix(self.model.array(matrix.key), self.roles[matrix.key], matrix.layer)

    def so_far(self, key: int) -> Any:
        """A leaf, with the values of those of its matrices that are quantized."""
        x = self.model.array(key)
        if not (done := {m.layer: q for m, q in self.done.items() if m.key == key}):
            return x
        layers = [
            dequantize(done[layer], jnp.float32)
            if layer in done
            else self.floats(Matrix(key, layer))
            for layer in range(math.prod(self.stacks[key]))
        ]
        values = from_matrices(jnp.stack(layers), x.shape, self.roles[key])
        return values.astype(self.model.dtype(key))

    def quantized(self, key: int) -> QArray:
        """A weight, once all its matrices are."""
        x, stack = self.model.array(key), self.stacks[key]
        layers = [self.done[Matrix(key, layer)] for layer in range(math.prod(stack))]
        q = jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)
        return from_matrices(q, x.shape, self.roles[key]).astype(self.model.dtype(key))


@partial(jax.jit, static_argnums=1)
def _matrix(x: jax.Array, roles: Roles, layer: int) -> jax.Array:
    matrices = as_matrices(x, roles)
    return matrices.reshape(-1, *matrices.shape[-2:])[layer].astype(jnp.float32)


def visit_layers(layers: Layers, batches: Iterable[Any], visit: Visit, *, carries: bool) -> None:
    """Visits each matrix that meets data, after its last use.

    If it `carries` errors, a second run has the quantized matrices, and the moments are whole.
    """
    programs = _Programs(layers)
    widths = {
        n: programs.width_of(m) for n, m in enumerate(layers.matrices) if m not in layers.done
    }
    weights = [layers.model.array, layers.so_far] if carries else [layers.model.array]
    with Spill() as spill:
        runs: list[tuple[Staged, list[SpilledDict]]] = []
        for batch in batches:
            program, start = programs.started(batch)
            if not runs:
                last_uses = programs.last_uses(program, dict(start))
            runs.append((program, [SpilledDict(spill, start) for _ in weights]))
        totals: dict[int, Moments] = {}
        count = max(len(program.stages) for program, _ in runs)
        for index in with_progress(range(count), "Calibrating", unit=" products"):
            constants: dict[Staged, list[Any]] = {}
            for program, states in runs:
                if index >= len(program.stages):
                    continue
                if program not in constants:
                    constants[program] = [programs.constants(program, index, w) for w in weights]
                advance = partial(programs.advance, program, index)
                in_floats, *quantized = map(advance, constants[program], states)
                seen = quantized[0] if carries else in_floats
                add_moments(totals, widths, seen, in_floats if carries else None)
            for number in [n for n in totals if last_uses.get(n, index) <= index]:
                if (moments := totals.pop(number)).count:
                    matrix = layers.matrices[number]
                    if (q := visit(matrix, layers.floats(matrix), moments)) is not None:
                        layers.done[matrix] = q
                    del widths[number]
            if (index + 1) % _STAGES_BETWEEN_TRIMS == 0:
                return_freed_memory()


class _Programs:
    """The model on floats, traced once for each kind of batch. It shows its products' inputs."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._model = layers, layers.model
        self._keys = self._model.array_keys
        self._known: list[tuple[Any, Staged]] = []
        self._seen: list[Seen] = []

    def width_of(self, matrix: Matrix) -> int:
        return self._layers.roles[matrix.key].as_matrices(self._model.array(matrix.key).shape)[-1]

    def started(self, batch: Sequence[Any]) -> tuple[Staged, Mapping[Any, Any]]:
        arrays, form = self._model.arrays_and_form(batch)
        program = next((known for other, known in self._known if other == form), None)
        if program is None:
            parameters = list(map(self._model.array, self._keys))
            traced = jax.make_jaxpr(partial(self._observed, batch))(parameters, arrays)
            self._known.append((form, program := Staged(traced, len(parameters))))
        return program, program.start(arrays)

    def constants(self, program: Staged, index: int, leaf: Callable[[int], Any]) -> list[Any]:
        return program.stages[index].constants(lambda position: leaf(self._keys[position]))

    def advance(self, program: Staged, index: int, constants: Any, state: Any) -> list[Seen]:
        program.stages[index].advance(constants, state)
        jax.effects_barrier()
        seen, self._seen = self._seen, []
        return seen

    def last_uses(self, program: Staged, state: dict[Any, Any]) -> dict[int, int]:
        """The last stage in which each matrix meets one batch."""
        stages: dict[int, int] = {}
        for index in range(len(program.stages)):
            constants = self.constants(program, index, self._model.array)
            for seen in self.advance(program, index, constants, state):
                stages |= dict.fromkeys(np.unique(seen.numbers).tolist(), index)
        return stages

    def _observed(self, batch: Sequence[Any], parameters: list[Any], arrays: list[Any]) -> None:
        leaves = dict(zip(self._keys, parameters, strict=True))
        for key, roles in self._layers.roles.items():
            q, stack = quantize_weight(leaves[key], roles, _LOSSLESS), self._layers.stacks[key]
            # A matrix's number stands in for the range of its inputs, and so follows it.
            numbers = self._layers.matrices.index(Matrix(key, 0)) + np.arange(math.prod(stack))
            numbers = numbers.reshape(*q.data.shape[: len(stack)], *[1] * (q.ndim - len(stack)))
            leaves[key] = with_activations(q, "int8", *[jnp.asarray(numbers, jnp.float32)] * 2)
        self._model.call(leaves, batch, arrays).run(Interpreter(Settings(observe=self._observe)))

    def _observe(self, numbers: jax.Array, rows: jax.Array, is_stable: bool) -> None:
        def keep(numbers: Any, rows: Any) -> None:
            self._seen.append(Seen(np.asarray(numbers, int), rows, is_stable))

        jax.debug.callback(keep, numbers, rows)
