"""Emits the custom calls."""

from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jaxquant._backends.backend import Site
from jaxquant._backends.cpu.attributes import Attributes, extents_attribute
from jaxquant._backends.cpu.shards import Cuttable
from jaxquant._backends.cpu.targets import target
from jaxquant._types.groups import Shape


def call(name: str, attributes: Attributes, site: Site) -> Any:
    return jax.ffi.ffi_lowering(target(name))(site.context, *site.values, **attributes)


def call_per_shard(name: str, attributes: Attributes, site: Site, cuttable: Cuttable) -> Any:
    ctx, values = site.context, site.values
    count = len(values)
    types = [
        jax.core.ShapedArray(view.shape, array.dtype)
        for view, array in zip(cuttable.views, [*ctx.avals_in, *ctx.avals_out], strict=True)
    ]
    operands = [
        _broadcast(_reshape(value, view.reshaped), view.shape)
        for value, view in zip(values, cuttable.views, strict=False)
    ]
    partitioning = {
        "mhlo.frontend_attributes": mlir.ir_attribute(
            {"num_batch_dims": str(len(cuttable.pieces))}
        ),
        "sdy.sharding_rule": _sharding_rule(cuttable, count),
    }
    lower = jax.ffi.ffi_lowering(target(name), extra_attributes=partitioning)
    viewed = ctx.replace(avals_in=types[:count], avals_out=types[count:])
    results = lower(viewed, *operands, **attributes | extents_attribute(cuttable.extents))
    return [_reshape(y, aval.shape) for y, aval in zip(results, ctx.avals_out, strict=True)]


def _sharding_rule(cuttable: Cuttable, operand_count: int) -> Any:
    """Tells the partitioner that all arrays share the pieces of each axis, and nothing else."""
    factors = list(cuttable.pieces)

    def own(size: int) -> int:
        factors.append(size)
        return len(factors) - 1

    def mapping(shape: Shape) -> Any:
        axes = [
            [axis] if length == pieces else [axis, own(length // pieces)]
            for axis, (length, pieces) in enumerate(zip(shape, cuttable.pieces, strict=False))
        ]
        axes += [[own(length)] for length in shape[-1:]]
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(axis) for axis in axes])

    mappings = [mapping(view.shape) for view in cuttable.views]
    operands, results = mappings[:operand_count], mappings[operand_count:]
    return sdy.OpShardingRuleAttr.get(factors, operands, results, is_custom=True)


def _reshape(value: Any, shape: Shape) -> Any:
    return stablehlo.reshape(_with_shape(value, shape), value)


def _broadcast(value: Any, shape: Shape) -> Any:
    return stablehlo.broadcast_in_dim(_with_shape(value, shape), value, list(range(len(shape))))


def _with_shape(value: Any, shape: Shape) -> Any:
    return ir.RankedTensorType.get(shape, value.type.element_type)
