"""`fake_quantize` and its derivatives against torch's learnable fake-quantize."""

import jax
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(("format", "low", "high"), [("int4", -8, 7), ("uint3", 0, 7)])
def test_learned_scale_and_zero_point(format, low, high, axis):
    rng = np.random.default_rng(0)
    x, cotangent = 3 * rng.standard_normal((2, 12, 20), np.float32)
    groups = 1 if axis is None else x.shape[axis]
    scale, zero_point = rng.uniform([[0.3], [1]], [[0.6], [4]], (2, groups)).astype(np.float32)
    # Per channel, torch rounds a fractional zero point one way forward and another way back.
    zero_point = zero_point if axis is None else zero_point.round()

    scheme = jq.Scheme(format, axis=axis, convention="torch")
    y, pull_back = jax.vjp(lambda x, *p: jq.fake_quantize(x, scheme, *p), x, scale, zero_point)

    leaves = [torch.tensor(array, requires_grad=True) for array in (x, scale, zero_point)]
    if axis is None:
        theirs = torch._fake_quantize_learnable_per_tensor_affine(*leaves, low, high, 1.0)
    else:
        theirs = torch._fake_quantize_learnable_per_channel_affine(*leaves, axis, low, high, 1.0)
    theirs.backward(torch.tensor(cotangent))

    assert_same_bits(y, theirs.detach().numpy())
    for ours, leaf in zip(pull_back(cotangent), leaves, strict=True):
        np.testing.assert_allclose(ours, leaf.grad.numpy(), rtol=1e-4, atol=1e-4)


def test_at_a_negative_zero_point_only_torchs_per_channel_backward_pass_agrees():
    # With the scale 0.5, these lie about both ends of the range.
    x = np.float32([[-9, -2.8, -2.7, -2.4, 0.3, 4.7, 4.9, 5.2, 5.3, 9]])

    def ours(zero_point):
        def total(x, *params):
            return jq.fake_quantize(x, jq.Scheme("int4", convention="torch"), *params).sum()

        return np.hstack(jax.tree.map(np.ravel, jax.grad(total, (0, 1, 2))(x, 0.5, zero_point)))

    def theirs(function, *axis):
        leaves = [torch.tensor(array, requires_grad=True) for array in (x, [0.5], [-3.0])]
        function(*leaves, *axis, -8, 7, 1.0).sum().backward()
        return np.hstack([leaf.grad.ravel() for leaf in leaves])

    per_channel = theirs(torch._fake_quantize_learnable_per_channel_affine, 0)
    np.testing.assert_allclose(ours(-3.0), per_channel, atol=1e-5)
    # Its forward pass has -3, but its backward pass truncates -3 + 0.5.
    per_tensor = theirs(torch._fake_quantize_learnable_per_tensor_affine)
    np.testing.assert_allclose(ours(-2.0), per_tensor, atol=1e-5)
    assert not np.allclose(per_tensor, per_channel)
