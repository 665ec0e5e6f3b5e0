"""The backend that calls the compiled kernels."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax

from jaxquant._backends import parts
from jaxquant._backends.backend import NoKernelError, Site
from jaxquant._backends.cpu import lowering, partitioner, shards
from jaxquant._backends.cpu.attributes import Attributes, array_formats, first_levels
from jaxquant._backends.cpu.handlers import HANDLERS, ProductHandler
from jaxquant._backends.cpu.library import library
from jaxquant._backends.cpu.targets import why_no_handlers
from jaxquant._backends.plans.convert import CastPlan
from jaxquant._backends.plans.plan import Plan, slots

_logger = logging.getLogger("jaxquant")
_SMALL_CAST = 256


@dataclass(frozen=True)
class CpuBackend:
    build: str | None = None  # Such as "avx2+vnni". None is the fastest that runs here.

    def lower(self, site: Site) -> Sequence[Any]:
        _check_can_call_kernels(site)
        if self.build is None and not site.strict and _is_faster_in_jax(site):
            raise NoKernelError("so small an array is faster there")
        plan, handler = site.plan, HANDLERS[type(site.plan)]
        attributes = {**array_formats(site.arrays), **handler.attributes(plan)}
        if isinstance(handler, ProductHandler):
            attributes |= first_levels(site.operands.params)
        devices = site.devices_to_share_among
        if devices == 1:
            return lowering.call(plan.name, self._on_build(site, attributes), site)
        if isinstance(handler, ProductHandler):
            if site.arrays[-1].dtype.itemsize < 4:
                return site.trace(lambda operands: parts.sum_then_narrow(site.run, plan, operands))
            factors = handler.factors(plan, site.operands)
            return partitioner.call(plan.name, self._on_build(site, attributes), site, factors)
        if plan.with_random_bits() != plan:
            return site.trace(lambda operands: parts.with_bits_drawn(site.run, plan, operands))
        try:
            views = shards.cuttable(handler.grid(plan, site.arrays), site, devices)
        except NoKernelError as reason:
            if (in_parts := handler.in_parts(plan)) is None:
                raise NoKernelError(f"it may be sharded, and {reason}") from None
            _logger.debug("%s runs in parts: it may be sharded, and %s", plan.name, reason)
            return site.trace(lambda operands: in_parts(site.run, plan, operands))
        return lowering.call_per_shard(plan.name, self._on_build(site, attributes), site, views)

    def name_for(self, plan: Plan[Any], operands: Any) -> str:
        try:
            array_formats([*slots(operands), *plan.results(operands)])
            HANDLERS[type(plan)].attributes(plan)
        except NoKernelError:
            return "jax"
        if why_no_handlers() or jax.default_backend() != "cpu":
            return "jax"
        return self.build or library().runnable[-1]

    def _on_build(self, site: Site, attributes: Attributes) -> Attributes:
        build = self.build or library().runnable[-1]
        if site.is_exported:
            # It may be loaded on any processor, or on any with the instruction set that was named.
            build = build.partition("+")[0] if self.build else "auto"
        _logger.debug("%s runs on %s", site.plan.name, build)
        return {"build": build, **attributes}


def _check_can_call_kernels(site: Site) -> None:
    # A handler reads its shapes when it is called, but shards are planned now.
    site.check_can_call_kernels("cpu", "CPUs", needs_shapes=site.devices_to_share_among > 1)
    if failure := why_no_handlers():
        if not site.strict:
            _warn_once(failure)
        raise NoKernelError(failure)


def _is_faster_in_jax(site: Site) -> bool:
    """A kernel's call takes about a microsecond. Other conversions are too long in JAX to gain."""
    if not isinstance(site.plan, CastPlan) or site.plan.rounding.mode == "stochastic":
        return False
    return not site.has_symbolic_shapes and math.prod(site.arrays[-1].shape) <= _SMALL_CAST


@cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"jaxquant runs on its JAX backend, with the same results but slower on a CPU, because "
        f"{failure}. Set JAXQUANT_BACKEND=jax to silence this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
