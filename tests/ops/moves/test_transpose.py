"""`QArray.T`."""

import jax
import pytest
from bits import assert_same_bits
from operations import normal
from qarray_samples import W, every_scheme, values

import jaxquant as jq
from jaxquant import QArray, Scheme


@every_scheme
def test_transposing_shares_the_leaves(scheme):
    q = jq.quantize(W, scheme)
    assert q.T.data is q.data
    assert (q.T.shape, q.T.nbytes) == (W.T.shape, q.nbytes)
    assert_same_bits(values(q.T), values(q).T)
    assert_same_bits(values(QArray.from_codes(q.T.codes, q.T.scheme, q.T.params)), values(q).T)


def test_a_stack_of_transposed_arrays():
    x = normal(3, 4, 5)
    stacked = jax.vmap(lambda x: jq.quantize(x, Scheme("int4", axis=0)).T)(x)
    plain = values(jq.quantize(x, Scheme("int4", axis=0, batch_dims=1)))
    assert_same_bits(values(stacked), plain.mT)
    assert_same_bits(values(stacked.T), plain.mT.T)
    assert_same_bits(values(stacked[1]), plain[1].T)
    with pytest.raises(ValueError, match="Transpose it after"):
        jax.vmap(jq.dequantize)(stacked.T)
