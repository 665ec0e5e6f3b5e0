"""A product's weights, as ffi/cuda/matmul.h reads them: (matrices, N, K), with K along the rows."""

import itertools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.cuda.formats import ABSENT, code_type, element_type
from jaxquant._backends.cuda.groups import run_length
from jaxquant._backends.cuda.launch import Field, template
from jaxquant._backends.plans.products import Weights
from jaxquant._backends.plans.stored import runs_of
from jaxquant._backends.xla.weights import unquantized
from jaxquant._types.formats import CodeFormat, FloatFormat, IntFormat, Trellis, storage_bits
from jaxquant._types.groups import Shape, align_extents
from jaxquant._types.levels import IntegerLevels, code_values
from jaxquant._types.names import CODE_FORMATS
from jaxquant._types.params import QParams, without_offset
from jaxquant._types.qarray import QArray

STEP = 256  # How much of K a warp takes at once.
_LEVEL = 2.0**-16  # That of the value 1. ffi/cuda/formats.h says why.
# These become bfloat16s by moving their bits. Other floats are looked up.
_SHIFTED = [
    CODE_FORMATS[name]
    for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn")
]


class _Grid(NamedTuple):
    """Which entry of a parameter a weight takes."""

    rows_per_matrix: int
    outputs_per_row: int
    columns: int
    inputs_per_column: int  # 0 if there is one column.


class Matrices:
    def __init__(self, weights: Weights, data: Any, params: QParams) -> None:
        if weights.sums_rows or weights.inner_batch_axes:
            raise NoKernelError("its weights are not stored as (out, in) matrices")
        self.format = weights.stored.format
        self.bits = storage_bits(self.format)
        if self.bits > 8:
            raise NoKernelError("the kernels take codes of up to 8 bits")
        self._shape = weights.stored.shape(data)
        self._extents = align_extents(weights.stored.extents, data.ndim)
        outputs = data.ndim - weights.column_axes - weights.row_axes
        inputs = data.ndim - weights.column_axes
        self._parts = slice(outputs), slice(outputs, inputs), slice(inputs, None)
        self.stack: Shape = self._shape[:outputs]
        self.count, self.n, self.k = (math.prod(self._shape[part]) for part in self._parts)
        self.row_bytes = math.prod(data.shape[inputs:])
        # The kernel counts all rows, and the bytes of 32 of them, in 32 bits.
        if max(self.count * self.n, 32 * self.k) >= 1 << 31:
            raise NoKernelError("its weights have too many rows, or too long ones")

        params, offset = without_offset(params)
        self._parameters = params.scale, params.zero_point, offset
        self._tensor_scale = params.tensor_scale
        grids = [self._grid(parameter) for parameter in self._parameters if parameter is not None]
        self._group = math.gcd(STEP, *(grid.inputs_per_column for grid in grids))
        self.parameters_per_step = len(grids) * STEP // self._group  # Of one output.
        self.has_blocks = any(grid.columns > 1 for grid in grids)
        if self._group < 8:
            raise NoKernelError("its blocks along K are no multiples of 8")
        if params.zero_point is not None and params.zero_point.dtype.itemsize > 1:
            raise NoKernelError("its zero points are wider than its codes")
        if params.tensor_scale is not None and self._grid(params.tensor_scale).columns > 1:
            raise NoKernelError("its tensor scale changes along K")

    def described(self, levels: IntegerLevels | None, is_exact: bool) -> tuple[str, list[Field]]:
        """The kernel's `Weights`, and the job's fields from the table to the tensor scale."""
        code, table = _decoder(self.format, levels, is_exact)
        readers, fields = zip(
            *map(self._reader, (*self._parameters, self._tensor_scale)), strict=True
        )
        copy = math.gcd(self.row_bytes, 16)
        options = self._group, copy if copy >= 4 else 1, *readers[:-1], readers[-1] != ABSENT
        return template("Weights", code, *options), [table, *itertools.chain(*fields)]

    def _grid(self, parameter: Any) -> _Grid:
        stack, outputs, inputs = (
            (parameter.shape[part], self._shape[part], self._extents[part]) for part in self._parts
        )
        matrices, rows, columns = (math.prod(part[0]) for part in (stack, outputs, inputs))
        if matrices not in (1, self.count):
            raise NoKernelError("some of its matrices share their parameters")
        extent = run_length(*inputs) if columns > 1 else 0
        return _Grid(rows if matrices > 1 else 0, run_length(*outputs), columns, extent)

    def _reader(self, parameter: Any) -> tuple[str, list[Field]]:
        """A `Reader` and its `Parameter`."""
        if parameter is None:
            return ABSENT, [None, None, 0, 0, 0, 0]
        *layout, extent = grid = self._grid(parameter)
        of_lane = max(STEP // self._group // 2, 1)
        is_aligned = extent == self._group and grid.columns % of_lane == 0
        if isinstance(parameter, QArray) and is_aligned and (run := _run(parameter, of_lane)):
            code, factor = code_type(parameter._layout.format), element_type(parameter.scale)
            reader = template("Reader", code, extent, True, factor)
            return reader, [parameter.data, parameter.scale, *layout, run.bit_length() - 1]
        plain = unquantized(parameter)
        reader = template("Reader", element_type(plain), extent, is_aligned)
        return reader, [plain, None, *layout, 0]


def _run(parameter: QArray, of_lane: int) -> int | None:
    """How many of its codes share a float, if a lane's codes are whole bytes under one float."""
    runs, bits = runs_of(parameter), storage_bits(parameter._layout.format)
    if not runs or runs.axis != -1 or runs.length % of_lane or of_lane * bits % 8:
        return None
    return runs.length if parameter.scale.size * runs.length == parameter.size else None


def _decoder(format: CodeFormat, levels: IntegerLevels | None, is_exact: bool) -> tuple[str, Any]:
    """Its name, and any table: each level as a sum of bfloat16s, or unless exact as just one."""
    if isinstance(format, IntFormat | Trellis) or (
        isinstance(format, FloatFormat) and format in _SHIFTED
    ):
        return code_type(format), None
    rest = np.array(levels.levels, np.float32) * levels.unit if levels else code_values(format)
    rest = np.pad(
        rest * _LEVEL, (0, (1 << storage_bits(format)) - len(rest)), constant_values=np.nan
    )
    terms: list[np.ndarray] = []
    while not terms or (is_exact and rest.any() and len(terms) < 3):
        terms.append(rest.astype(ml_dtypes.bfloat16))
        rest = np.subtract(rest, terms[-1], np.zeros_like(rest), where=np.isfinite(rest))
    return template("Table", storage_bits(format), len(terms)), np.stack(terms)
