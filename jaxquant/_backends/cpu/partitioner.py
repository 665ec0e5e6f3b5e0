"""Runs a product's kernel on each shard, under automatic sharding.

Shardings are chosen after lowering. So a product lowers to a placeholder, and XLA calls back with
the shardings to ask for one device's program. XLA's own partitioner for kernels cannot serve: it
cuts all operands alike, and here `x` has axes that the weights lack. Nor can JAX's
`custom_partitioning`, whose programs cannot be serialized and hold a pointer that defeats the
persistent cache. The placeholder carries all that the callbacks need, as text.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jaxlib import xla_client

from jaxquant._backends.backend import Site
from jaxquant._backends.cpu.attributes import Attributes
from jaxquant._backends.cpu.factors import Factors
from jaxquant._backends.cpu.targets import target
from jaxquant._types.groups import Shape

# For each factor that is cut, the shard of it that each device holds.
Cuts = dict[int, np.ndarray]

_PLACEHOLDER = "jaxquant_sharded_product"


class _Product(NamedTuple):
    """Lists have an entry for each operand, and then the result's."""

    target: str
    attributes: str
    shapes: Sequence[Shape]
    elements: Sequence[str]
    factors: Factors


def call(name: str, attributes: Attributes, site: Site, factors: Factors) -> Any:
    axes = site.context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext) and axes.manual_axes:
        # Here XLA numbers the devices of each manual shard apart, so a sum could not name them.
        factors = factors.without_cutting_sums()
    (result,) = site.context.avals_out
    element = mlir.dtype_to_ir_type(result.dtype)
    types = [*(value.type for value in site.values), ir.RankedTensorType.get(result.shape, element)]
    product = _Product(
        target(name),
        str(mlir.ir_attribute(attributes)),
        [tuple(array.shape) for array in types],
        [str(array.element_type) for array in types],
        factors,
    )
    placeholder = stablehlo.CustomCallOp(
        types[-1:],
        site.values,
        _PLACEHOLDER,
        backend_config=ir.StringAttr.get(json.dumps(product)),
    )
    placeholder.attributes["sdy.sharding_rule"] = _sharding_rule(product)
    return placeholder.results


def _sharding_rule(product: _Product) -> Any:
    """Lets shardings spread from array to array along the factors."""
    sizes = list(product.factors.pieces)

    def own(size: int) -> int:
        sizes.append(size)
        return len(sizes) - 1

    def parts(factor: int | None, length: int) -> list[int]:
        if factor is None or sizes[factor] == 1:
            return [own(length)]
        return [factor] if length == sizes[factor] else [factor, own(length // sizes[factor])]

    arrays = [
        list(map(parts, axes, shape))
        for axes, shape in zip(product.factors.axes, product.shapes, strict=True)
    ]
    used = sorted({factor for array in arrays for axis in array for factor in axis})
    *operands, result = (
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([*map(used.index, a)]) for a in array])
        for array in arrays
    )
    return sdy.OpShardingRuleAttr.get([sizes[i] for i in used], operands, [result], is_custom=True)


def _read(text: bytes) -> _Product:
    product = _Product(*json.loads(text))
    return product._replace(factors=Factors(*product.factors))


def _result_sharding(_: Any, operands: Sequence[Any], __: Any, text: bytes) -> Any:
    """Only GSPMD asks. Shardy reads the sharding rule."""
    factors = _read(text).factors
    cuts = _choose_cuts(factors, [*operands, None])
    return _sharding(factors.axes[-1], cuts)


def _partition(_: Any, operands: Sequence[Any], __: Any, result: Any, text: bytes) -> Any:
    product = _read(text)
    cuts = _choose_cuts(product.factors, [*operands, result])
    shardings = [_sharding(axes, cuts) for axes in product.factors.axes]
    return _program(product, cuts).encode(), shardings[:-1], shardings[-1]


def _choose_cuts(factors: Factors, shardings: Sequence[Any]) -> Cuts:
    """Keeps every cut that it can. Where arrays disagree, the weights stay and the others move."""
    cuts: Cuts = {}
    for array in factors.data, 0, -1:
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


def _program(product: _Product, cuts: Cuts) -> str:
    """One device's part in StableHLO: the kernel, and a sum across devices if K is cut."""
    factors = product.factors
    counts: dict[int | None, int] = {factor: _count(shards) for factor, shards in cuts.items()}
    types, layouts = [], []
    for axes, shape, element in zip(factors.axes, product.shapes, product.elements, strict=True):
        lengths = (-(-n // counts.get(factor, 1)) for factor, n in zip(axes, shape, strict=True))
        types.append(f"tensor<{'x'.join([*map(str, lengths), element])}>")
        layouts.append(f"dense<{list(range(len(shape)))[::-1]}> : tensor<{len(shape)}xindex>")
    *operands, result = types
    names = [f"%operand{i}" for i in range(len(operands))]

    ending = f"return %part : {result}"
    if factors.summed in cuts:
        # The devices of a group hold the same part of the result, and one shard of K each.
        devices = _devices_by(sorted(cuts, key=lambda factor: factor == factors.summed), cuts)
        groups = devices.swapaxes(-1, -2).reshape(-1, counts[factors.summed])
        scalar = f"tensor<{product.elements[-1]}>"
        ending = f"""
          %sum = "stablehlo.all_reduce"(%part) ({{
            ^add(%a: {scalar}, %b: {scalar}):
              %c = stablehlo.add %a, %b : {scalar}
              stablehlo.return %c : {scalar}
          }}) {{
            replica_groups = dense<{groups.tolist()}> : tensor<{len(groups)}x{groups.shape[1]}xi64>,
            channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
            use_global_device_ids
          }} : ({result}) -> {result}
          return %sum : {result}"""
    return f"""
      func.func @main({", ".join(map("{}: {}".format, names, operands))}) -> {result} {{
        %part = stablehlo.custom_call @{product.target}({", ".join(names)}) {{
          api_version = 4 : i32,
          backend_config = {product.attributes},
          operand_layouts = [{", ".join(layouts[:-1])}],
          result_layouts = [{layouts[-1]}]
        }} : ({", ".join(operands)}) -> {result}
        {ending}
      }}"""


# An exported program is partitioned where it is loaded, without being lowered there.
xla_client.register_custom_call_partitioner(
    _PLACEHOLDER, lambda sharding, *_: sharding, _partition, _result_sharding
)
