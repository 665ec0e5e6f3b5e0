"""The backend that calls the compiled kernels."""

import math
import warnings
from dataclasses import dataclass
from functools import cache

import jax
import numpy as np

from jaxquant._backends.backend import Call, CustomCall, NoKernelError
from jaxquant._backends.cpu.attributes import array_formats, first_levels
from jaxquant._backends.cpu.handlers import HANDLERS, target, why_no_handlers
from jaxquant._backends.cpu.library import library
from jaxquant._backends.plans.convert import CastPlan
from jaxquant._backends.plans.epilogue import EpiloguePlan
from jaxquant._backends.plans.joint import JointPlan
from jaxquant._backends.plans.plan import slots
from jaxquant._backends.plans.products import ProductPlan

_SMALL_CAST = 256


@dataclass(frozen=True)
class CpuBackend:
    build: str | None = None  # Such as "avx2+vnni". None is the fastest that runs here.
    platform = "cpu"

    @property
    def name(self) -> str:
        return self.build or library().runnable[-1]

    def code(self, call: Call) -> CustomCall:
        plan, operands = call.plan, call.operands
        if failure := why_no_handlers():
            if not call.strict:
                _warn_once(failure)
            raise NoKernelError(failure)
        if isinstance(plan, JointPlan):
            return _joined(
                [
                    self.code(call._replace(plan=plan.each, operands=own))
                    for own in operands.apart()
                ],
                call,
            )
        if type(plan) not in HANDLERS:
            raise NoKernelError("XLA's own code serves it on a CPU")
        if self.build is None and not call.strict and _is_faster_in_jax(call):
            raise NoKernelError("so small an array is faster there")
        build = self.name
        if call.is_exported:
            # It may be loaded on any processor, or on any with the instruction set that was named.
            build = build.partition("+")[0] if self.build else "auto"
        formats = array_formats([*slots(operands), *plan.results(operands)])
        attributes = {"build": build, **formats, **HANDLERS[type(plan)](plan)}
        if isinstance(plan, ProductPlan):
            attributes |= first_levels(operands.params)
        elif isinstance(plan, EpiloguePlan):
            attributes |= first_levels(operands.product.params)
            attributes["rectifies"] = np.int64(operands.epilogue.rectifies)
        return CustomCall(target(plan.name), attributes)


def _joined(codes: list[CustomCall], call: Call) -> CustomCall:
    """A product's handler takes one input, then several weights, and gives a result for each."""
    target, attributes = codes[0]
    if any((code.attributes["first_levels"] != attributes["first_levels"]).any() for code in codes):
        raise NoKernelError("its weights' scales are quantized in different ways")
    formats = array_formats([*slots(call.operands), *call.plan.results(call.operands)])
    return CustomCall(target, attributes | formats)


def _is_faster_in_jax(call: Call) -> bool:
    """A kernel's call takes about a microsecond. Other conversions are too long in JAX to gain."""
    if not isinstance(call.plan, CastPlan) or call.plan.rounding.mode == "stochastic":
        return False
    size = math.prod(call.operands.x.shape)
    return not jax.export.is_symbolic_dim(size) and size <= _SMALL_CAST


@cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"jaxquant runs on its JAX backend, with the same results but slower on a CPU, because "
        f"{failure}. Set JAXQUANT_BACKEND=jax to silence this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
