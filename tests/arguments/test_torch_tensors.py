"""torch tensors are taken as the arrays that they hold."""

import jax.numpy as jnp
import numpy as np
import pytest
from operations import assert_same_tree, normal

import jaxquant as jq

torch = pytest.importorskip("torch")


def every_call(x, scale, codes):
    scheme = jq.Scheme("int8", axis=1)
    q = jq.QArray.from_codes(codes, scheme, scale)
    return (
        jq.QArray.from_packed(codes, (4, 6), scheme, scale),
        jq.cast(x, "float16"),
        jq.quantize(x, scheme, scale),
        jq.fake_quantize(x, scheme, scale[0]),
        jq.dequantize(q, bias=x),
        jq.RunningRange.start(scheme, (4, 6)).update(x).params,
        jq.matmul(x, q.T),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_transposed_parameter(dtype):
    x, codes = normal(6, 4).astype(jnp.dtype(dtype)), np.int8(normal(4, 6) * 9)
    tensor = torch.nn.Parameter(torch.tensor(np.float32(x)).to(getattr(torch, dtype)))
    actual = every_call(tensor.T, tensor[:, 0], torch.tensor(codes))
    assert_same_tree(actual, every_call(x.T, x[:, 0], codes))
