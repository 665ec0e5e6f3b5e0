"""Runs a model on data a product at a time, and quantizes each matrix once its inputs are known."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._interpret.interpreter import Interpreter, Settings
from jaxquant._interpret.stages import Staged
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ptq.matrices import as_matrices, from_matrices
from jaxquant._ptq.models import Model
from jaxquant._ptq.moments import Moments, Seen, add_moments
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.roles import Roles
from jaxquant._ptq.shards import (
    automatic,
    gathered,
    scattered,
    sharded_like,
    sharding_of,
    without_mesh,
)
from jaxquant._ptq.spill import Spill, SpilledDict, return_freed_memory
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme
from jaxquant._types.with_activations import with_activations

# The interpreter follows QArrays, so floats go in as int32 codes. Those of a matrix reach 2^27,
# which is finer than float32 and leaves room for the values that will replace them.
_CODE_BITS = 27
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
        # Every layer reads its stack, so that goes to the device only once.
        self._resident = {key: jnp.asarray(x) for key, x in model.matrices().items() if x.ndim > 2}
        self._so_far: dict[int, jax.Array] = {}
        self._unwritten: dict[int, list[Matrix]] = defaultdict(list)

    def is_stack(self, key: int) -> bool:
        return math.prod(self.stacks[key]) > 1

    def array(self, key: int) -> Any:
        return self._resident.get(key, self.model.array(key))

    @without_mesh()
    def floats(self, matrix: Matrix) -> jax.Array:
        x = automatic(self.array(matrix.key))
        return jnp.asarray(gathered(_matrix(x, self.roles[matrix.key], matrix.layer)))

    def finish(self, matrix: Matrix, q: QArray) -> None:
        self.done[matrix] = scattered(q, self.array(matrix.key))
        self._unwritten[matrix.key].append(matrix)

    @without_mesh()
    def so_far(self, key: int) -> Any:
        """A leaf, with the values of those of its matrices that are quantized."""
        if key not in self._unwritten:
            return self.array(key)
        x = self._so_far.pop(key) if key in self._so_far else jnp.array(self.array(key))
        for matrix in self._unwritten[key]:
            values = dequantize(gathered(self.done[matrix]), jnp.float32)
            x = _with_matrix(automatic(x), values, self.roles[key], matrix.layer)
        if sharding := sharding_of(self.array(key)):
            x = jax.device_put(x, sharding)
        # A stack is kept and updated in place. Keeping the others would only double the model.
        if self.is_stack(key):
            self._so_far[key], self._unwritten[key] = x, []
        return x

    @without_mesh()
    def quantized(self, key: int) -> QArray:
        """A weight, once all its matrices are."""
        x, stack = self.model.array(key), self.stacks[key]
        layers = gathered([self.done[Matrix(key, layer)] for layer in range(math.prod(stack))])
        q = jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)
        q = from_matrices(q, x.shape, self.roles[key]).astype(self.model.dtype(key))
        return sharded_like(q, x)


def _window(shape: Shape, roles: Roles, layer: int) -> tuple[list[Any], Shape]:
    """Where one matrix of a stack starts, and its shape there."""
    index = jnp.unravel_index(layer, [shape[axis] for axis in roles.stack])
    starts = dict(zip(roles.stack, index, strict=True))
    return (
        [jnp.int32(starts.get(axis, 0)) for axis in range(len(shape))],
        tuple(1 if axis in starts else length for axis, length in enumerate(shape)),
    )


@partial(jax.jit, static_argnums=1)
def _matrix(x: jax.Array, roles: Roles, layer: int) -> jax.Array:
    matrix = as_matrices(lax.dynamic_slice(x, *_window(x.shape, roles, layer)), roles)
    return matrix.reshape(matrix.shape[-2:]).astype(jnp.float32)


@partial(jax.jit, static_argnums=2, donate_argnums=0)
def _with_matrix(x: jax.Array, matrix: jax.Array, roles: Roles, layer: int) -> jax.Array:
    starts, shape = _window(x.shape, roles, layer)
    return lax.dynamic_update_slice(x, from_matrices(matrix, shape, roles).astype(x.dtype), starts)


@partial(jax.jit, static_argnums=1)
def _steps(x: jax.Array, roles: Roles) -> jax.Array:
    """A power of two for each matrix, in which its floats are counted."""
    sizes = jnp.abs(as_matrices(x, roles).astype(jnp.float32))
    largest = sizes.max((-2, -1), keepdims=True, where=jnp.isfinite(sizes), initial=2.0**-90)
    return jnp.ldexp(jnp.float32(1), jnp.frexp(largest)[1] - _CODE_BITS)


@partial(jax.jit, static_argnums=1)
def _as_codes(x: jax.Array, roles: Roles, steps: jax.Array) -> QArray:
    """With no kernel and no division, XLA fuses it into a slice, which then reads one layer."""
    codes = jnp.rint(as_matrices(x, roles).astype(jnp.float32) * (1 / steps)).astype(jnp.int32)
    scheme = Scheme("int32", batch_dims=len(roles.stack))
    return from_matrices(QArray.from_codes(codes, scheme, steps, dtype=x.dtype), x.shape, roles)


def visit_layers(layers: Layers, batches: Iterable[Any], visit: Visit, *, carries: bool) -> None:
    """Visits each matrix that meets data, after its last use.

    If it `carries` errors, a second run has the quantized matrices, and the moments are whole.
    """
    programs = _Programs(layers)
    widths = {
        n: programs.width_of(m) for n, m in enumerate(layers.matrices) if m not in layers.done
    }
    weights = [layers.array, layers.so_far] if carries else [layers.array]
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
                        layers.finish(matrix, q)
                    del widths[number]
            if (index + 1) % _STAGES_BETWEEN_TRIMS == 0:
                return_freed_memory()


class _Programs:
    """The model on floats, traced once for each kind of batch. It shows its products' inputs."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._model = layers, layers.model
        self._keys = self._model.array_keys
        self._known: list[tuple[Any, Staged]] = []
        self._seen: list[tuple[int, Seen]] = []  # Each with its shard.
        with without_mesh():
            steps = {
                key: _steps(automatic(layers.array(key)), r) for key, r in layers.roles.items()
            }
        self._steps = gathered(steps)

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
        seen, self._seen = self._model.seen_by_all(self._seen), []
        # Shards report in any order, but two runs must be compared row by row.
        return [product for _, product in sorted(seen, key=lambda pair: pair[0])]

    def last_uses(self, program: Staged, state: dict[Any, Any]) -> dict[int, int]:
        """The last stage in which each matrix meets one batch."""
        stages: dict[int, int] = {}
        for index in range(len(program.stages)):
            constants = self.constants(program, index, self._layers.array)
            for seen in self.advance(program, index, constants, state):
                stages |= dict.fromkeys(np.unique(seen.numbers).tolist(), index)
        return stages

    def _observed(self, batch: Sequence[Any], parameters: list[Any], arrays: list[Any]) -> None:
        leaves = dict(zip(self._keys, parameters, strict=True))
        firsts = {m.key: number for number, m in enumerate(self._layers.matrices) if not m.layer}
        for key, roles in self._layers.roles.items():
            q, stack = _as_codes(leaves[key], roles, self._steps[key]), self._layers.stacks[key]
            # A matrix's number stands in for the range of its inputs, and so follows it.
            numbers = firsts[key] + np.arange(math.prod(stack))
            numbers = numbers.reshape(*q.data.shape[: len(stack)], *[1] * (q.ndim - len(stack)))
            leaves[key] = with_activations(q, "int8", *[jnp.asarray(numbers, jnp.float32)] * 2)
        self._model.call(leaves, batch, arrays).run(Interpreter(Settings(observe=self._observe)))

    def _observe(self, numbers: jax.Array, rows: jax.Array, is_stable: bool) -> None:
        def keep(shard: Any, numbers: Any, rows: Any) -> None:
            # As a JAX array, `rows` would tie all that is fitted to it to the callback's device.
            seen = Seen(np.asarray(numbers, int), np.asarray(rows), is_stable)
            self._seen.append((int(shard), seen))

        axes = jax.sharding.get_abstract_mesh().manual_axes
        jax.debug.callback(keep, lax.axis_index(axes) if axes else 0, numbers, rows)
