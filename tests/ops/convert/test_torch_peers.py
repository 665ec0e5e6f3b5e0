"""torch's quantizers, bitsandbytes' NF4 and torchao's NVFP4. Skipped where they are missing."""

import warnings

import numpy as np
import pytest
import reference
from bits import assert_same_bits

import jaxquant as jq

# These libraries warn of their own deprecations, on import and on use.
pytestmark = pytest.mark.filterwarnings("ignore")
NF4 = jq.Scheme("nf4", convention="torch")


def peer(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


def ties(scale):
    middles = np.float32((np.arange(-320, 320) / 2) * scale)
    return np.concatenate([middles, np.nextafter(middles, np.inf), np.nextafter(middles, -np.inf)])


def weights():
    rng = np.random.default_rng(0)
    return np.float32(rng.standard_normal((256, 512)) * 2 ** rng.uniform(-6, 2, (256, 1)))


@pytest.mark.parametrize("scale", [0.1, 0.3, 1.0, 0.0237])
def test_torch_fake_quantize(scale, backend):
    torch, x = peer("torch"), ties(scale)
    expected = torch.fake_quantize_per_tensor_affine(torch.from_numpy(x), scale, 3, -128, 127)
    actual = jq.fake_quantize(x, jq.Scheme("int8", convention="torch"), scale, 3)
    assert_same_bits(actual, expected.numpy(), inputs=x)


@pytest.mark.parametrize("scale", [0.1, 0.3, 1.0, 0.0237])
def test_torch_quantize_per_tensor(scale, backend):
    torch, x = peer("torch"), ties(scale)
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        pytest.skip("this torch does not quantize with FBGEMM")
    expected = torch.quantize_per_tensor(torch.from_numpy(x), scale, 3, torch.qint8).int_repr()
    actual = jq.quantize(x, jq.Scheme("int8", convention="fbgemm"), scale, 3)
    assert_same_bits(actual.data, expected.numpy(), inputs=x)


def test_nf4_equals_bitsandbytes(backend):
    torch, functional, x = peer("torch"), peer("bitsandbytes.functional"), weights()
    packed, state = functional.quantize_4bit(torch.from_numpy(x), blocksize=64, quant_type="nf4")
    # It multiplies by 1 / absmax. Dividing moves about one value in four million to another code.
    q = jq.quantize(x, NF4)
    assert_same_bits(q.scale.ravel(), state.absmax.numpy())
    # bitsandbytes puts the first code of a pair in the high half of its byte.
    data = np.asarray(q.data).ravel()
    assert_same_bits(data << 4 | data >> 4, packed.numpy().ravel())
    assert_same_bits(jq.dequantize(q), functional.dequantize_4bit(packed, state).numpy())


def nf4_of_bitsandbytes(x):
    """The unpacked codes of all of `x` in a row, and the scales."""
    torch, functional = peer("torch"), peer("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.from_numpy(x), blocksize=64, quant_type="nf4")
    return np.hstack([packed.numpy() >> 4, packed.numpy() & 15]).ravel(), state.absmax.numpy()


def test_the_blocks_of_bitsandbytes_run_across_rows():
    x = weights()[:4, :96].copy()
    codes, scale = nf4_of_bitsandbytes(x)
    assert_same_bits(jq.quantize(x.ravel(), NF4).codes, codes)
    assert_same_bits(jq.quantize(x.ravel(), NF4).scale, scale)
    assert not np.array_equal(jq.quantize(x, NF4).codes.ravel(), codes)


def test_bitsandbytes_gives_a_block_of_zeros_another_scale():
    x = np.zeros(64, np.float32)
    (codes, scale), q = nf4_of_bitsandbytes(x), jq.quantize(x, NF4)
    assert_same_bits(q.codes, codes)
    assert (q.scale.item(), scale.item()) == (1, 0)


def test_bitsandbytes_takes_the_lower_entry_at_a_midpoint_that_was_rounded_up():
    table = np.float64(reference.NF4.values)
    exact = (table[:-1] + table[1:]) / 2
    middles = np.float32(exact)
    x = np.ones(64, np.float32)
    x[:45] = np.ravel([middles, np.nextafter(middles, -np.inf), np.nextafter(middles, np.inf)])
    excess = jq.quantize(x, NF4).codes - nf4_of_bitsandbytes(x)[0]
    assert_same_bits(excess, np.pad(np.uint8(middles > exact), (0, 49)))
    assert excess.sum() == 6


def test_nvfp4_equals_torchao(backend):
    torch, nvfp4, x = peer("torch"), peer("torchao.prototype.mx_formats.nvfp4_tensor"), weights()
    tensor_scale = nvfp4.per_tensor_amax_to_scale(torch.from_numpy(x).abs().max())
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(torch.from_numpy(x), per_tensor_scale=tensor_scale)
    # It multiplies by (1 / tensor scale) / block scale, which can only matter at a tie.
    q = jq.quantize(x, "nvfp4")
    assert_same_bits(q.tensor_scale.squeeze(), tensor_scale.numpy())
    assert_same_bits(np.asarray(q.scale).view(np.uint8), theirs.scale.view(torch.uint8).numpy())
    assert_same_bits(q.data, theirs.qdata.numpy())
    assert_same_bits(jq.dequantize(q), theirs.dequantize(torch.float32).numpy())
