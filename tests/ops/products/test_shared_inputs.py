"""One call may multiply an input by several weights. Each result has the bits of its own call."""

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from handler_calls import RNG, record

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

K = 1024
# For (K, N) weights and one row, threads cut K into 4, 1 and 2 parts.
WIDTHS = 328, 40, 136
INPUT_ROWS = 4  # Of the attribute "formats": the input, and its three parameters.


def call_of(scheme, axis, activations, rows, width):
    blocks = {"block_size": K} if scheme.startswith("trellis") else {}

    def caller():
        w = np.zeros((width, K) if axis else (K, width), np.float32)
        q = jq.quantize(w, jq.Scheme(scheme, axis=axis, **blocks))
        return jq.matmul(
            np.zeros((rows, K), np.float32), q.T if axis else q, activations=activations
        )

    call = record("integer_matmul" if activations else "matmul", caller)
    # Random bytes would make every result NaN.
    operands = [
        RNG.standard_normal(x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
        for x in call.operands
    ]
    return call._replace(operands=operands)


def joined(calls):
    tables = [call.attributes["formats"].reshape(-1, 6) for call in calls]
    rows = [tables[0][:INPUT_ROWS], *(t[INPUT_ROWS:-1] for t in tables), *(t[-1:] for t in tables)]
    return calls[0]._replace(
        operands=[calls[0].operands[0], *(x for call in calls for x in call.operands[1:])],
        results=[call.results[0] for call in calls],
        attributes=calls[0].attributes | {"formats": np.concatenate(rows).ravel()},
    )


def assert_same_as_apart(calls):
    for actual, call in zip(joined(calls).run(), calls, strict=True):
        (expected,) = call._replace(operands=[calls[0].operands[0], *call.operands[1:]]).run()
        assert np.isfinite(expected).all()
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("scheme", "axis", "activations", "rows"),
    [
        ("q4_0", 1, "int8", 1),
        ("q4_0", 0, "int8", 1),
        ("q4_1", 0, None, 2),
        ("q4_k", 1, "int8", 70),
        ("q8_0", 0, None, 20),
        ("trellis3", 1, "int8", 1),
        ("trellis4", 1, None, 20),
    ],
)
def test_each_result_has_the_bits_of_its_own_call(scheme, axis, activations, rows):
    assert_same_as_apart([call_of(scheme, axis, activations, rows, width) for width in WIDTHS])


def test_weights_with_other_blocks_get_inputs_of_their_own():
    blocks, whole_rows = (call_of("q8_0", 1, "int8", 1, width) for width in WIDTHS[:2])
    x, codes, scale = whole_rows.operands
    assert_same_as_apart([blocks, whole_rows._replace(operands=[x, codes, scale[:, :1]]), blocks])


def test_five_products_are_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="one to four products"):
        joined([call_of("q4_0", 1, "int8", 1, 8)] * 5).run()
