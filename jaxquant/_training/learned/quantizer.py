"""What stands in a weight's place while it is trained. Pickles and checkpoints name its fields."""

import dataclasses
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from jaxquant._ops.convert.fake_quantize import fake_quantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.matrices import as_matrices, from_matrices
from jaxquant._ptq.roles import Roles
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

Axes = tuple[Shape, Shape, Shape]  # Those of the stack, of the outputs and of the inputs.

# Learned numbers count this many times over, so that the weights' learning rate suits them too.
GAIN = 8.0
STATIC = {"static": True}


class NotAnArray:
    """Tells a model that takes it for an array what to call."""

    __array_ufunc__ = None

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_ADVICE)

    __array__ = __jax_array__ = __getitem__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {_ADVICE}")


_ADVICE = (
    "A weight from `add_quantizers` is not an array. Give the model "
    "`jaxquant.fake_quantize_tree(tree)` to train it, or `jaxquant.merge_quantizers(tree)` to run "
    "it through `jaxquant.quantized(fn)`."
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Quantizer(NotAnArray):
    """Its first leaf has the weight's shape. The others go with the (stack, out, in) matrices."""

    scheme: Scheme = dataclasses.field(metadata=STATIC)  # For those matrices.
    axes: Axes = dataclasses.field(metadata=STATIC)
    # The name by which other places refer to it.
    tie: str | None = dataclasses.field(default=None, metadata=STATIC)

    def has_intact_frozen_part(self) -> jax.Array | bool:
        return True

    def values(self, estimator: str, soft: bool) -> jax.Array:
        """Unless `soft`, they have the bits of `dequantize(self.merged())`."""
        raise NotImplementedError

    def merged(self) -> QArray:
        raise NotImplementedError

    def as_matrices(self, x: jax.Array) -> jax.Array:
        return as_matrices(x, roles_of(self.axes))

    def shaped_like(self, matrices: Any, x: jax.Array) -> Any:
        return from_matrices(matrices, x.shape, roles_of(self.axes))


def roles_of(axes: Axes) -> Roles:
    return Roles(*axes, is_multiplied=True, is_table=False)


def outline(matrices: Any, scheme: Scheme, dtype: np.dtype) -> QArray:
    """The quantized matrices, with shapes for leaves."""
    return jax.eval_shape(
        lambda x: quantize(x, scheme), jax.ShapeDtypeStruct(matrices.shape, dtype)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Recalibrated(Quantizer):
    """Only the weight is learned. Its scales follow it at each step."""

    weight: jax.Array

    @partial(jax.jit, static_argnums=(1, 2))
    def values(self, estimator: str, soft: bool) -> jax.Array:
        matrices = fake_quantize(self.as_matrices(self.weight), self.scheme, estimator=estimator)
        return self.shaped_like(matrices, self.weight)

    @jax.jit
    def merged(self) -> QArray:
        return self.shaped_like(quantize(self.as_matrices(self.weight), self.scheme), self.weight)
