"""`method=` as a function of a matrix, the statistics of its inputs and a scheme."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._ops.moves.transpose import stored_as
from jaxquant._ptq.choices import Choices
from jaxquant._ptq.matrices import Roles
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, named_axes, with_axes, without_custom_rule

Method = Callable[[jax.Array, Statistics, Scheme], QArray]


@dataclasses.dataclass(frozen=True)
class CustomMethod:
    """A user's function, whose results are checked."""

    function: Method
    # The argument of `quantize_model` that counts on each matrix having the scheme it is given.
    fixed_by: str | None

    def __call__(self, weight: jax.Array, statistics: Statistics, scheme: Scheme) -> QArray:
        q = self.function(weight.astype(jnp.float32), statistics, scheme)
        if not isinstance(q, QArray):
            raise TypeError(
                f"`method` must return a QArray, as `jaxquant.quantize` does, but returns a "
                f"{type(q).__name__}."
            )
        if q.shape != weight.shape or not q._input.is_plain:
            raise ValueError(
                f"`method` must return a QArray of its weight's shape {weight.shape}, with no "
                f"permutation, rotation or activations, but returns {q}."
            )
        if self.fixed_by and q.scheme != with_axes(
            without_custom_rule(scheme), named_axes(scheme, 2)
        ):
            raise ValueError(
                f"With `{self.fixed_by}`, `method` must keep the scheme that it is given, but "
                f"turns {scheme} into {q.scheme}."
            )
        return stored_as(q, range(2))

    def programs(self, model: Model, roles: dict[int, Roles], choices: Choices) -> Iterator[Any]:
        """What it computes for these matrices. Its name would not show an edit to its code."""
        shapes = {key: roles[key].as_matrices(model.array(key).shape)[-2:] for key in choices}
        for shape, scheme in dict.fromkeys((shapes[k], s) for k in choices for s in choices[k]):
            w, square, count = map(_floats, (shape, shape[1:] * 2, ()))
            for drift in square, None:
                run = jax.jit(lambda w, statistics, scheme=scheme: self(w, statistics, scheme))
                try:
                    program = run.lower(w, Statistics(count, square, drift))
                except jax.errors.JAXTypeError as error:
                    raise TypeError(_NO_PROGRAM) from error
                if "callback" in (text := program.as_text()):
                    raise TypeError(_NO_PROGRAM)
                yield text, program.out_info.scheme


def _floats(shape: Shape) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


_NO_PROGRAM = (
    "`resume` tells one `method` from another by its program, so `jax.jit` must be able to trace "
    "it, and it must have no callback."
)
