"""Direct calls to the handlers, which must never trust their caller."""

import contextlib

import jax
import numpy as np
import pytest
from effort import THOROUGH
from handler_calls import CALLERS, X, random_bytes, record, recorded

import jaxquant as jq
from jaxquant._backends.cpu.handlers import target

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

every_handler = pytest.mark.parametrize("name", CALLERS)


def refused():
    return pytest.raises(jax.errors.JaxRuntimeError, match="Malformed jaxquant call")


def with_attribute(call, name, value):
    return call._replace(attributes=call.attributes | {name: value})


def with_array(call, index, shape, dtype):
    arrays = [*call.operands, *call.results]
    count = len(call.operands)
    arrays[index] = (random_bytes if index < count else jax.ShapeDtypeStruct)(shape, dtype)
    return call._replace(operands=arrays[:count], results=arrays[count:])


@every_handler
def test_a_buffer_of_the_wrong_size_is_refused(name):
    call = recorded(name)
    call.run()
    for index, array in enumerate([*call.operands, *call.results]):
        # No grouping of these arrays has 7 entries along its last axis.
        other_width = np.int32 if array.dtype.itemsize == 2 else np.int16
        changes = [((*array.shape[:-1], 7), array.dtype), (array.shape, other_width)]
        if index < len(call.operands):
            changes.append(((0, *array.shape[1:]), array.dtype))
        for change in changes:
            with refused():
                with_array(call, index, *change).run()


@every_handler
def test_missing_and_unknown_attributes_are_refused(name):
    call = recorded(name)
    changed = [call._replace(attributes={}), call._replace(operands=call.operands[:-1])]
    changed += [with_attribute(call, "formats", call.attributes["formats"][:-1])]
    for attribute, value in call.attributes.items():
        if isinstance(value, str):
            changed += [with_attribute(call, attribute, wrong) for wrong in ("sse", np.int64(1))]
    for each in changed:
        with refused():
            each.run()


@every_handler
def test_any_number_in_an_attribute_gives_a_result_or_an_error(name):
    """A fault here ends the process. tools/test_build.sh makes the quiet ones do so too."""
    call, rng = recorded(name), np.random.default_rng(0)
    places = [
        (attribute, index)
        for attribute, value in call.attributes.items()
        if np.asarray(value).dtype == np.int64
        for index in np.ndindex(np.shape(value))
    ]
    numbers = [-(2**63), -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 127, 2**31, 2**63 - 1]
    attempts, served = 400 if THOROUGH else 12, 0
    for _ in range(attempts):
        attribute, index = places[rng.integers(len(places))]
        value = np.array(call.attributes[attribute])
        value[index] = rng.choice(numbers)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            with_attribute(call, attribute, value[()]).run()
            served += 1
    assert 0 < served < attempts


@pytest.mark.parametrize("name", [name for name in CALLERS if "convolution" in name])
def test_a_window_that_the_filters_do_not_have_is_refused(name):
    call = recorded(name)
    window = call.attributes["window"]  # Each axis has a size, a stride, padding and two dilations.
    changed = [window[:-1], window[:5], np.tile(window, 2)]
    for index, value in (0, 2), (5, 2**29), (1, 0), (2, 2**62), (3, -1), (4, 0):
        changed.append(np.where(np.arange(len(window)) == index, value, window))
    for each in changed:
        with refused():
            with_attribute(call, "window", each).run()


@pytest.mark.parametrize("name", ["quantize", "tangent", "calibrate", "attention"])
def test_a_trellis_is_refused_where_it_has_no_code(name):
    four_bits = recorded("matmul with a trellis").attributes
    # The recorded calibration has zero points, for which it would be refused first.
    call = record(name, lambda: jq.quantize(X, "int4")) if name == "calibrate" else recorded(name)
    attribute = "key_layout" if name == "attention" else "code_format"
    row = np.append(four_bits["code_format"], call.attributes[attribute][6:])
    call = with_attribute(with_attribute(call, attribute, row), "table", four_bits["table"])
    with pytest.raises(jax.errors.JaxRuntimeError, match="trellis codes"):
        call.run()


def test_a_trellis_needs_whole_words_and_a_table_that_can_be_negated():
    call = recorded("dequantize a trellis")
    table = call.attributes["table"]
    for wrong in table[:-1], np.full_like(table, -128):
        with refused():
            with_attribute(call, "table", wrong).run()
    shorter = with_array(with_array(call, 0, (11, 105), np.uint8), -1, (11, 280), np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="whole words"):
        shorter.run()


def test_picks_out_of_range_take_the_nearest_matrix():
    call = recorded("matmul with picks")
    # Random floats could make every result NaN.
    tame = [np.ones_like(x) if x.dtype == np.float32 else x for x in call.operands[:-1]]

    def with_picks(picks):
        return call._replace(operands=[*tame, np.int32(picks)]).run()[0].tobytes()

    assert with_picks([-(2**31), 2, 2**31 - 1]) == with_picks([0, 1, 1]) != with_picks([1, 1, 0])


def test_calls_share_their_decoded_attributes_only_if_the_bytes_are_equal():
    call = record("dequantize", lambda: jq.dequantize(jq.quantize(X, "nf4")))
    codes, scale = call.operands
    run = jax.ffi.ffi_call(target(call.name), call.results)

    def with_entries(value):
        entries = np.full_like(call.attributes["entries"], value)
        return run(codes, np.ones_like(scale), **call.attributes | {"entries": entries})[0]

    plus, minus = jax.jit(lambda: (with_entries(0.0), with_entries(-0.0)))()
    assert np.signbit(minus).all()
    assert not np.signbit(plus).any()
