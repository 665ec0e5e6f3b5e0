"""A codebook that is learned with the scales, one for each weight."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.convert.arithmetic import exact_product, exact_sum
from jaxquant._ops.convert.fake_quantize import Estimator
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.convert.traced_codebook import increasing, through_table
from jaxquant._training.learned.quantizer import GAIN
from jaxquant._training.learned.scales import LearnedScales
from jaxquant._types.formats import Codebook
from jaxquant._types.qarray import QArray, with_learned_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedCodebook(LearnedScales):
    moves: jax.Array  # Of each entry from where the scheme has it, in mean gaps.

    def merged(self) -> QArray:  # type: ignore[override]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            raise TypeError(
                "`tree` is traced, but a learned codebook must be read back to become a "
                "`Codebook`. Call `merge_quantizers` outside `jax.jit`."
            )
        return with_learned_table(self._with_codebook(Codebook(jax.device_get(self._table()))))

    @partial(jax.jit, static_argnums=1)
    def _with_codebook(self, codebook: Codebook) -> QArray:
        params, scheme = self._params(), dataclasses.replace(self.scheme, format=codebook)
        codes, _ = through_table(self._matrices, self._table(), params, scheme)
        q = QArray.from_codes(codes, scheme, params, dtype=self.weight.dtype)
        return self._as_weight(q)

    def _round_trip(self, x: jax.Array, estimator: Estimator) -> jax.Array:
        _, values = through_table(x, self._table(), self._params(), self.scheme, estimator)
        return to_float(values, x.dtype)

    @jax.jit
    def _table(self) -> jax.Array:
        start = np.array(self.scheme.values, np.float32)
        gap = (float(start[-1]) - float(start[0])) / (len(start) - 1)
        moves = exact_product(self.moves.astype(jnp.float32), jnp.float32(GAIN * gap))
        return increasing(exact_sum(jnp.asarray(start), moves))
