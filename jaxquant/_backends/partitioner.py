"""Runs a kernel on each shard, under automatic sharding.

Shardings are chosen after lowering. So a call lowers to a placeholder, and XLA calls back with the
shardings to ask for one device's program. XLA's own partitioner for kernels cannot serve: it cuts
all operands alike, and a product's input has axes that the weights lack. Nor can JAX's
`custom_partitioning`, whose programs cannot be serialized and hold a pointer that defeats the
persistent cache. The placeholder describes the call to the callbacks in JSON.
"""

import hashlib
import json
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jaxlib import xla_client

from jaxquant._backends.backend import CustomCall
from jaxquant._backends.plans.factors import Factors
from jaxquant._backends.plans.plan import Plan
from jaxquant._types.groups import Shape

# For each factor that is cut, the shard of it that each device holds.
Cuts = dict[int, np.ndarray]

_PLACEHOLDER = "jaxquant_sharded_call"


class Traced(NamedTuple):
    """Code that depends on a shard's shapes. Only the process that lowered it can partition it."""

    function: Callable[[Any], Sequence[Any]]
    plan: Plan[Any]
    operands: Any
    platform: str

    def key(self) -> str:
        """It is the same in every process, so that the persistent cache finds the program."""
        operands = str(jax.tree.structure(self.operands)), str(jax.tree.leaves(self.operands))
        return hashlib.sha256(pickle.dumps((self.plan, operands, self.platform))).hexdigest()

    def stablehlo(self, shapes: Sequence[Shape]) -> str:
        """The function `@shard`, and any that it calls."""
        leaves, structure = jax.tree.flatten(self.operands)
        shards = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, leaves, strict=False)]
        on_leaves = jax.jit(
            lambda *xs: self.function(jax.tree.unflatten(structure, xs)), keep_unused=True
        )
        with jax.set_mesh(None):
            lowered = on_leaves.trace(*shards).lower(lowering_platforms=(self.platform,))
        functions = "\n".join(map(str, lowered.compiler_ir().body))
        return functions.replace("public @main(", "private @shard(")


_traced: dict[str, Traced] = {}


class _Sharded(NamedTuple):
    """A call. Its lists have an entry for each operand, and then for each result."""

    target: str  # A handler's, or a key of `_traced`.
    attributes: str | None  # A handler's.
    operand_count: int
    shapes: Sequence[Shape]
    elements: Sequence[str]
    factors: Factors


def placeholder(
    context: Any, operands: Sequence[Any], factors: Factors, code: CustomCall | Traced
) -> Sequence[Any]:
    """Emits a call that XLA will replace by `code` on each shard."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext) and axes.manual_axes:
        # Here XLA numbers the devices of each manual shard apart, so a sum could not name them.
        pieces = [1 if f == factors.contracting else n for f, n in enumerate(factors.pieces)]
        factors = factors._replace(pieces=pieces)
    if isinstance(code, CustomCall):
        target, attributes = code.target, str(mlir.ir_attribute(code.attributes))
    else:
        target, attributes = code.key(), None
        _traced[target] = code
    results = [
        ir.RankedTensorType.get(y.shape, mlir.dtype_to_ir_type(y.dtype)) for y in context.avals_out
    ]
    types = [*(operand.type for operand in operands), *results]
    shapes, elements = [tuple(t.shape) for t in types], [str(t.element_type) for t in types]
    call = _Sharded(target, attributes, len(operands), shapes, elements, factors)
    config = ir.StringAttr.get(json.dumps(call))
    operation = stablehlo.CustomCallOp(results, operands, _PLACEHOLDER, backend_config=config)
    operation.attributes["sdy.sharding_rule"] = _sharding_rule(call)
    return operation.results


def register(plugin: Any = None) -> None:
    """Tells jaxlib's compiler, or a plugin's, how to partition the placeholder."""
    callbacks = lambda sharding, *_: sharding, _partition, _inferred_sharding
    xla_client.register_custom_call_partitioner(_PLACEHOLDER, *callbacks, c_api=plugin)


def _sharding_rule(call: _Sharded) -> Any:
    """Lets shardings spread from array to array along the factors."""
    sizes = list(call.factors.pieces)

    def own(size: int) -> int:
        sizes.append(size)
        return len(sizes) - 1

    def parts(factor: int | None, length: int) -> list[int]:
        if factor is None or sizes[factor] == 1:
            return [own(length)]
        return [factor] if length == sizes[factor] else [factor, own(length // sizes[factor])]

    arrays = [
        list(map(parts, axes, shape))
        for axes, shape in zip(call.factors.axes, call.shapes, strict=True)
    ]
    used = sorted({factor for array in arrays for axis in array for factor in axis})
    mappings = [
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([*map(used.index, a)]) for a in array])
        for array in arrays
    ]
    operands, results = mappings[: call.operand_count], mappings[call.operand_count :]
    return sdy.OpShardingRuleAttr.get([sizes[i] for i in used], operands, results, is_custom=True)


def _read(text: bytes) -> _Sharded:
    call = _Sharded(*json.loads(text))
    return call._replace(factors=Factors(*call.factors))


def _inferred_sharding(_: Any, operands: Sequence[Any], shape: Any, text: bytes) -> Any:
    """Only GSPMD asks. Shardy reads the sharding rule."""
    call = _read(text)
    return _result_sharding(call, shape, _choose_cuts(call.factors, [*operands, None]))


def _partition(_: Any, operands: Sequence[Any], shape: Any, result: Any, text: bytes) -> Any:
    call = _read(text)
    last = result.tuple_elements()[-1] if shape.is_tuple() else result
    cuts = _choose_cuts(call.factors, [*operands, last])
    shardings = [_sharding(axes, cuts) for axes in call.factors.axes[: call.operand_count]]
    return _program(call, cuts).encode(), shardings, _result_sharding(call, shape, cuts)


def _result_sharding(call: _Sharded, shape: Any, cuts: Cuts) -> Any:
    results = [_sharding(axes, cuts) for axes in call.factors.axes[call.operand_count :]]
    return xla_client.HloSharding.tuple_sharding(shape, results) if shape.is_tuple() else results[0]


def _choose_cuts(factors: Factors, shardings: Sequence[Any]) -> Cuts:
    """Keeps every cut that it can. Where arrays disagree, the largest stays and the others move."""
    cuts: Cuts = {}
    for array in factors.largest, 0, -1:
        for factor, shards in _cuts_of(shardings[array], factors.axes[array]).items():
            fits = factor in factors.paddable or factors.pieces[factor] % _count(shards) == 0
            if fits and factor not in cuts and _is_grid([*cuts.values(), shards]):
                cuts[factor] = shards
    return cuts


def _cuts_of(sharding: Any, axes: Sequence[int | None]) -> Cuts:
    if sharding is None or not sharding.is_tiled():
        return {}
    places = np.unravel_index(
        np.argsort(sharding.tile_assignment_devices()), sharding.tile_assignment_dimensions()
    )
    named = zip(axes, places, strict=False)  # A last place may number the replicas.
    return {factor: shards for factor, shards in named if factor is not None and shards.any()}


def _count(shards: np.ndarray) -> int:
    return int(shards.max()) + 1


def _is_grid(cuts: Sequence[np.ndarray]) -> bool:
    """Whether every combination of shards lies on equally many devices."""
    _, copies = np.unique(cuts, axis=1, return_counts=True)
    return len(copies) == math.prod(map(_count, cuts)) and len(set(copies)) == 1


def _devices_by(factors: Sequence[Any], cuts: Cuts) -> np.ndarray:
    """The devices, with an axis for each factor, and a last one for those that are alike in all."""
    whole = np.zeros_like(next(iter(cuts.values())))
    shards = [cuts.get(factor, whole) for factor in factors]
    return np.lexsort(shards[::-1]).reshape(*map(_count, shards), -1)


def _sharding(axes: Sequence[int | None], cuts: Cuts) -> Any:
    if cuts.keys().isdisjoint(axes):
        return xla_client.HloSharding.replicate()
    replicas = [xla_client.OpSharding.Type.REPLICATED]
    return xla_client.HloSharding.subgroup_with_device_ordering(_devices_by(axes, cuts), replicas)


def _program(call: _Sharded, cuts: Cuts) -> str:
    """One device's part in StableHLO: the kernel, and a sum across devices if K is cut."""
    counts: dict[int | None, int] = {factor: _count(shards) for factor, shards in cuts.items()}
    shapes = [
        tuple(-(-n // counts.get(factor, 1)) for factor, n in zip(axes, shape, strict=True))
        for axes, shape in zip(call.factors.axes, call.shapes, strict=True)
    ]
    types = [
        f"tensor<{'x'.join([*map(str, shape), element])}>"
        for shape, element in zip(shapes, call.elements, strict=True)
    ]
    names, count = [f"%array{i}" for i in range(len(types))], call.operand_count
    operands, results = ", ".join(names[:count]), ", ".join(names[count:])
    parameters = ", ".join(map("{}: {}".format, names[:count], types))
    result_types = ", ".join(types[count:])

    if call.attributes is None:
        functions, kernel = _traced[call.target].stablehlo(shapes), f"call @shard({operands})"
    else:
        layouts = [
            f"dense<{[*range(len(s))][::-1] or ''}> : tensor<{len(s)}xindex>" for s in shapes
        ]
        functions = ""
        kernel = f"""stablehlo.custom_call @{call.target}({operands}) {{
          api_version = 4 : i32,
          backend_config = {call.attributes},
          operand_layouts = [{", ".join(layouts[:count])}],
          result_layouts = [{", ".join(layouts[count:])}]
        }}"""
    is_summed = call.factors.contracting in cuts
    return f"""{functions}
      func.func @main({parameters}) -> ({result_types}) {{
        {results} = {kernel} : ({", ".join(types[:count])}) -> ({result_types})
        {_all_reduce(call, cuts, results, result_types) if is_summed else ""}
        return {"%sum" if is_summed else results} : {result_types}
      }}"""


def _all_reduce(call: _Sharded, cuts: Cuts, part: str, part_type: str) -> str:
    """The devices of a group hold the same part of the result, and one shard of K each."""
    contracting, scalar = call.factors.contracting, f"tensor<{call.elements[-1]}>"
    devices = _devices_by(sorted(cuts, key=lambda factor: factor == contracting), cuts)
    groups = devices.swapaxes(-1, -2).reshape(-1, devices.shape[-2])
    return f"""%sum = "stablehlo.all_reduce"({part}) ({{
      ^add(%a: {scalar}, %b: {scalar}):
        %c = stablehlo.add %a, %b : {scalar}
        stablehlo.return %c : {scalar}
    }}) {{
      replica_groups = dense<{groups.tolist()}> : tensor<{len(groups)}x{groups.shape[1]}xi64>,
      channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
      use_global_device_ids
    }} : ({part_type}) -> {part_type}"""


# An exported program is partitioned where it is loaded, without being lowered there.
register()
