"""torchao's emulation of its fp8 and MX training layers. Skipped where it is missing."""

import warnings

import jax
import numpy as np
import pytest
from models import assert_close, floats

import jaxquant as jq

# torchao warns of its own deprecations, on import and on use.
pytestmark = pytest.mark.filterwarnings("ignore")
X, W, DY = floats(64, 96) * 3, floats(32, 96) / 10, floats(64, 32) / 1000


def peer(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


def assert_agrees(recipe, layer):
    """`layer(x, w)` is theirs, with an (out, in) weight."""
    torch = peer("torch")
    x, w = torch.tensor(X, requires_grad=True), torch.nn.Parameter(torch.tensor(W))
    y = layer(x, w)
    y.backward(torch.tensor(DY))
    ours, back = jax.vjp(jq.fake_quantized(lambda w, x: x @ w.T, recipe), W, X)
    assert_close([ours, *back(DY)], [a.detach().numpy() for a in (y, w.grad, x.grad)])
    assert np.abs(ours - X @ W.T).max() > 0.01 * np.abs(ours).max()


def test_fp8():
    torch, float8 = peer("torch"), peer("torchao.float8")

    def layer(x, w):
        linear = torch.nn.Linear(96, 32, bias=False)
        linear.weight = w
        config = float8.Float8LinearConfig(emulate=True)
        return float8.convert_to_float8_training(linear, config=config)(x)

    assert_agrees("fp8", layer)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        ("mxfp8", "float8_e4m3fn"),
        (jq.Recipe(*[jq.Scheme("mxfp4", scale_rule="ceil")] * 3), "float4_e2m1fn_x2"),
    ],
)
def test_mx(recipe, dtype):
    torch, config = peer("torch"), peer("torchao.prototype.mx_formats.config")
    linear = peer("torchao.prototype.moe_training.mxfp8_linear")
    options = (
        *[getattr(torch, dtype)] * 3,
        32,
        linear.KernelPreference.EMULATED,
        config.MXFP8Dim0CastKernelChoice.TORCH,
        config.MXFP8Dim1CastKernelChoice.TORCH,
        config.ScaleCalculationMode.RCEIL,
        False,
    )
    assert_agrees(recipe, lambda x, w: linear.mx_mm.apply(x, w, *options))
