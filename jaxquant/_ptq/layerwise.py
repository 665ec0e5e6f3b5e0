"""Runs a model on data a product at a time, and quantizes each matrix once its inputs are known."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import whole_along
from jaxquant._interpret.stages import Staged
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.inputs import Inputs, Seen
from jaxquant._ptq.matrices import Roles, as_matrices, from_matrices, numbered
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics, add_moments
from jaxquant._ptq.progress import with_progress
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

_STAGES_BETWEEN_TRIMS = 8


class Matrix(NamedTuple):
    key: int  # Of its weight.
    layer: int  # Its place in that weight's stack.


# Is given a matrix, its floats and its inputs' moments. It may return what is to replace them.
Visit = Callable[[Matrix, jax.Array, Statistics], QArray | None]


class Layers:
    """The matrices of some weights, as floats and as they are quantized."""

    def __init__(self, model: Model, roles: Mapping[int, Roles]) -> None:
        self.model, self.roles = model, roles
        self.shapes = {key: r.as_matrices(model.array(key).shape) for key, r in roles.items()}
        self.stacks = {key: shape[:-2] for key, shape in self.shapes.items()}
        self.matrices = [
            Matrix(key, layer) for key in roles for layer in range(math.prod(self.stacks[key]))
        ]
        self.done: dict[Matrix, QArray] = {}
        self.in_floats: set[Matrix] = set()  # They will run as floats, whatever their codes are.
        self.stage: int | None = None  # The one that `visit_layers` is at.
        # What an earlier call finished, and at which stage. There it takes the place of the floats.
        self.restored: dict[Matrix, tuple[int | None, QArray]] = {}
        # Every layer reads its stack, so that goes to the device only once.
        stacks = {} if model.is_lazy else model.matrices
        self._resident = {key: jnp.asarray(x) for key, x in stacks.items() if x.ndim > 2}
        self._so_far: dict[int, jax.Array] = {}
        self._unwritten: dict[int, list[Matrix]] = defaultdict(list)

    def is_stack(self, key: int) -> bool:
        return math.prod(self.stacks[key]) > 1

    def name(self, matrix: Matrix) -> str:
        """As `compare` prints it."""
        stack = [length for length in self.stacks[matrix.key] if length > 1]
        index = [*map(int, np.unravel_index(matrix.layer, stack))] if stack else ""
        return f"{self.model.path(matrix.key)}{index}"

    def is_begun(self, key: int) -> bool:
        return key in self._unwritten

    def array(self, key: int) -> Any:
        return self._resident[key] if key in self._resident else self.model.read(key)

    @without_mesh()
    def floats(self, matrix: Matrix) -> jax.Array:
        """In their own dtype, as a large table in float32 would outweigh all else."""
        x, roles = automatic(self.array(matrix.key)), self.roles[matrix.key]
        if isinstance(x, jax.core.Tracer):  # `automatic` and `gathered` leave it as it is.
            x = whole_along(x, range(x.ndim))
        return jnp.asarray(
            gathered(x if roles.order == (0, 1) else _matrix(x, roles, matrix.layer))
        )

    def finish(self, matrix: Matrix, q: QArray) -> None:
        self.done[matrix] = scattered(q, self.model.array(matrix.key))
        if matrix not in self.in_floats:
            self._unwritten[matrix.key].append(matrix)

    @without_mesh()
    def so_far(self, key: int) -> Any:
        """A leaf, with the values of those of its matrices that are quantized."""
        if not self.is_begun(key):
            return self.array(key)
        like, roles = self.model.array(key), self.roles[key]

        def values(matrix: Matrix) -> jax.Array:
            return dequantize(
                gathered(self.done[matrix]), jax.dtypes.canonicalize_dtype(like.dtype)
            )

        if not self.is_stack(key):
            x = from_matrices(values(Matrix(key, 0)), like.shape, roles)
        else:
            x = self._so_far.pop(key) if key in self._so_far else jnp.array(self.array(key))
            for matrix in self._unwritten[key]:
                x = _with_matrix(automatic(x), values(matrix), roles, matrix.layer)
        if sharding := sharding_of(like):
            x = jax.device_put(x, sharding)
        # A stack is kept and updated in place. Keeping the others would only double the model.
        if self.is_stack(key):
            self._so_far[key], self._unwritten[key] = x, []
        return x

    @without_mesh()
    def quantized(self, key: int) -> QArray:
        """Takes out a weight, once all its matrices are."""
        x, stack = self.model.array(key), self.stacks[key]
        layers = gathered([self.done.pop(Matrix(key, layer)) for layer in range(math.prod(stack))])
        if len({jax.tree.structure(q) for q in layers}) > 1:
            raise ValueError(
                f"The matrices of the stack {self.model.path(key)!r} become one QArray, so "
                f"`method` must give them all one scheme and the same kinds of parameters."
            )
        q = jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)
        q = from_matrices(q, x.shape, self.roles[key]).astype(
            jax.dtypes.canonicalize_dtype(x.dtype)
        )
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
    return matrix.reshape(matrix.shape[-2:])


@partial(jax.jit, static_argnums=2, donate_argnums=0)
def _with_matrix(x: jax.Array, matrix: jax.Array, roles: Roles, layer: int) -> jax.Array:
    starts, shape = _window(x.shape, roles, layer)
    return lax.dynamic_update_slice(x, from_matrices(matrix, shape, roles).astype(x.dtype), starts)


def visit_layers(
    layers: Layers,
    batches: Iterable[Batch],
    visit: Visit,
    *,
    carries: bool,
    programs: "Programs | None" = None,
) -> None:
    """Visits each matrix that multiplies data, after its last use.

    If it `carries` errors, a second run has the quantized matrices, and the moments are whole.
    Calls that share their `programs` compile them once.
    """
    programs = programs or Programs(layers)
    known = layers.done.keys() | layers.restored.keys()
    widths = {n: layers.shapes[m.key][-1] for n, m in enumerate(layers.matrices) if m not in known}
    # Moments and their factors are four square matrices of float32.
    with Spill(taken=carries * 16 * max(widths.values(), default=0) ** 2) as spill:
        runs: list[tuple[Staged, list[SpilledDict]]] = []
        for batch in batches:
            program, start = programs.started(batch)
            if not runs:
                last_uses = programs.last_uses(program, dict(start))
            runs.append((program, [SpilledDict(spill, start) for _ in range(1 + carries)]))
        totals: dict[int, Statistics] = {}
        count = max(len(program.stages) for program, _ in runs)
        for index in with_progress(range(count), "Calibrating", unit=" products"):
            constants: dict[Staged, list[Any]] = {}
            for program, states in runs:
                if index >= len(program.stages):
                    continue
                if program not in constants:
                    constants[program] = programs.constants(program, index, carries)
                advance = partial(programs.advance, program, index)
                in_floats, *quantized = map(advance, constants[program], states)
                seen = quantized[0] if carries else in_floats
                add_moments(totals, widths, seen, in_floats if carries else None)
            constants.clear()
            layers.stage = index
            for matrix, (stage, q) in layers.restored.items():
                if stage == index:
                    layers.finish(matrix, q)
            for number in [n for n in totals if last_uses.get(n, index) <= index]:
                if (moments := totals.pop(number)).count:
                    matrix = layers.matrices[number]
                    if (new := visit(matrix, layers.floats(matrix), moments)) is not None:
                        layers.finish(matrix, new)
                    del widths[number]
                del moments  # It may be larger than its matrix.
                return_freed_memory()
            if (index + 1) % _STAGES_BETWEEN_TRIMS == 0:
                return_freed_memory()
    layers.stage = None


class Programs:
    """The model on floats, traced once for each kind of batch. It shows its products' inputs."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._model = layers, layers.model
        self._keys = list(self._model.arrays)
        self._known: dict[Any, Staged] = {}
        self._handler = Inputs()

    def started(self, batch: Batch) -> tuple[Staged, Mapping[Any, Any]]:
        arrays = jax.tree.leaves(batch)
        kind = jax.tree.structure(batch), *((x.shape, x.dtype) for x in arrays)
        if kind not in self._known:
            parameters = list(self._model.arrays.values())
            traced = jax.make_jaxpr(self._run)(parameters, batch)
            self._known[kind] = Staged(traced, len(parameters))
        return self._known[kind], self._known[kind].start(arrays)

    def constants(self, program: Staged, index: int, carries: bool) -> list[Any]:
        """A stage's for the float run and, if it `carries` errors, for the quantized one."""
        stage, layers = program.stages[index], self._layers
        floats = stage.constants(lambda position: layers.array(self._keys[position]))
        if carries and any(layers.is_begun(self._keys[position]) for position in stage.positions):
            return [floats, stage.constants(lambda position: layers.so_far(self._keys[position]))]
        return [floats] * (1 + carries)  # So a large table is held once.

    def advance(self, program: Staged, index: int, constants: Any, state: Any) -> list[Seen]:
        program.stages[index].advance(constants, state)
        seen = self._model.seen_by_all(self._handler.take_seen())
        # Shards report in any order, but two runs must be compared row by row.
        return [product for _, product in sorted(seen, key=lambda pair: pair[0])]

    def last_uses(self, program: Staged, state: dict[Any, Any]) -> dict[int, int]:
        """The last stage in which each matrix multiplies one batch."""
        stages: dict[int, int] = {}
        for index in with_progress(range(len(program.stages)), "Compiling", unit=" products"):
            [constants] = self.constants(program, index, carries=False)
            for seen in self.advance(program, index, constants, state):
                stages |= dict.fromkeys(np.unique(seen.numbers).tolist(), index)
        return stages

    def _run(self, parameters: list[Any], batch: Batch) -> None:
        leaves = dict(zip(self._keys, parameters, strict=True))
        with self._handler.masking(batch.mask, leaves):
            self._model.run(leaves, batch, self._handler, numbered(leaves, self._layers.roles))
