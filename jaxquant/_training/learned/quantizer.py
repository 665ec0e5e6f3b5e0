"""What stands in a weight's place while it is trained. Pickles and checkpoints name its fields."""

import dataclasses
from functools import partial
from typing import Any, NoReturn

import jax

from jaxquant._ops.convert.fake_quantize import Estimator, fake_quantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.matrices import Roles, as_matrices, from_matrices
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, spelled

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantizer(NotAnArray):
    """Its first leaf has the weight's shape. A subclass works on (stack, out, in) matrices."""

    scheme: Scheme = dataclasses.field(metadata=STATIC)  # For those matrices.
    axes: Axes = dataclasses.field(metadata=STATIC)
    # The name by which other places refer to it.
    tie: str | None = dataclasses.field(default=None, metadata=STATIC)

    def __repr__(self) -> str:
        first: Any = next(iter(jax.tree.leaves(self)), None)
        # Tree utilities put anything in the leaves.
        is_array = hasattr(first, "dtype")
        weight = f"{first.dtype}[{','.join(map(str, first.shape))}]" if is_array else repr(first)
        scheme = spelled(dataclasses.replace(self.scheme, batch_dims=0), 2)
        return f"{type(self).__name__}({weight}, {scheme})"

    def values(self, estimator: Estimator, soft: bool) -> Any:
        """Unless `soft`, they have the bits of `dequantize(self.merged())`."""
        # A function may close over traced values, which must not end up in a compilation cache.
        run = _values if callable(estimator) else _jitted_values
        return run(self, estimator, soft)

    @jax.jit
    def merged(self) -> QArray:
        return self._as_weight(self._quantized())

    def is_intact(self) -> jax.Array | bool:
        """Whether its frozen part can still be read."""
        return True

    def _fake_quantized(self, estimator: Estimator, soft: bool) -> jax.Array:
        raise NotImplementedError

    def _quantized(self) -> QArray:
        raise NotImplementedError

    @property
    def _matrices(self) -> jax.Array:
        return as_matrices(jax.tree.leaves(self)[0], roles_of(self.axes))

    def _as_weight(self, matrices: Any) -> Any:
        return from_matrices(matrices, jax.tree.leaves(self)[0].shape, roles_of(self.axes))

    def _abstract(self, dtype: Any) -> QArray:
        """The quantized matrices, with shapes and dtypes for leaves."""
        x = jax.ShapeDtypeStruct(self._matrices.shape, dtype)
        return jax.eval_shape(partial(quantize, scheme=self.scheme), x)


def _values(quantizer: Quantizer, estimator: Estimator, soft: bool) -> jax.Array:
    return quantizer._as_weight(quantizer._fake_quantized(estimator, soft))


_jitted_values = jax.jit(_values, static_argnums=(1, 2))


def roles_of(axes: Axes) -> Roles:
    return Roles(*axes, is_multiplied=True, is_table=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recalibrated(Quantizer):
    """Only the weight is learned. Its scales follow it at each step."""

    weight: jax.Array

    def _fake_quantized(self, estimator: Estimator, soft: bool) -> jax.Array:
        return fake_quantize(self._matrices, self.scheme, estimator=estimator)

    def _quantized(self) -> QArray:
        return quantize(self._matrices, self.scheme)
