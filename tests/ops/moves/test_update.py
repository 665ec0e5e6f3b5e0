"""`q.at[...].set(x)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from hypothesis import note
from movable import FORMATS, any_case, for_some, run, whole_slice
from operations import assert_same_tree, normal
from qarray_samples import W, values

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._ops.moves.update import update_slice

OF_ONE_LEVEL = [options for options in FORMATS if options["format"] != "nvfp4"]
PER_POSITION = Scheme("int8", axis=(0, 1, 2))


def single_axes(case):
    """Those along which one index holds whole groups and bytes."""
    pairs = zip(case.groups, case.codes_in_whole_bytes, strict=True)
    return [axis for axis, pair in enumerate(pairs) if pair == (1, 1)]


def check(case, index, update):
    """`update(q, new)` must give the very leaves that quantizing the updated floats gives."""
    x = case.x.copy()
    shown = x.transpose(case.order)
    new = shown[index] = 3 * normal(*shown[index].shape, seed=2)

    def traced(old, new, x):
        return update(case.quantize(old), new), case.quantize(x)

    assert_same_tree(*run(traced, case.x, new, x))


@for_some(16)
def test_set_quantizes_the_new_values(random):
    case = any_case(random, OF_ONE_LEVEL)
    index = [whole_slice(random, case, axis) for axis in range(len(case.shape))]
    for axis in single_axes(case):
        length = case.shape[axis]
        # Two indices that differ, since the order of writes to one place is not defined.
        pair = np.array(random.sample(range(length), min(length, 2)))
        index[axis] = random.choice([index[axis], random.randrange(-length, length), pair])
    note(index)
    check(case, tuple(index), lambda q, new: q.at[tuple(index)].set(new))


@for_some(6)
def test_update_slice_clamps_its_start(random):
    case = any_case(random, OF_ONE_LEVEL)
    lengths = [
        random.randint(1, n) if axis in single_axes(case) else n
        for axis, n in enumerate(case.shape)
    ]
    starts = [random.randint(-1, n) for n in case.shape]
    note((starts, lengths))
    clamped = np.clip(starts, 0, np.subtract(case.shape, lengths))
    window = tuple(map(slice, clamped, clamped + lengths))
    check(case, window, lambda q, new: update_slice(q, new, list(map(jnp.int32, starts))))


UPDATES = {
    "one position": lambda q, x, i: q.at[..., i].set(x),
    "one for each sequence": lambda q, x, i: q.at[jnp.arange(2), ..., i + jnp.arange(2)].set(x),
    "a slice": lambda q, x, i: update_slice(q, x[..., None], [0, 0, 0, i]),
}


@pytest.mark.parametrize(
    ("scheme", "update"),
    [
        (PER_POSITION, "one position"),
        (Scheme("float8_e4m3fn", axis=(0, 1, 2)), "one for each sequence"),
        (Scheme("uint4", block_size=32, scale_dtype="float16"), "a slice"),
        (Scheme("mxfp8"), "a slice"),
    ],
    ids=str,
)
def test_a_donated_cache_is_updated_in_place(scheme, update):
    zeros = jax.ShapeDtypeStruct((2, 4096, 4, 64), jnp.float32)
    cache = jax.eval_shape(lambda x: jq.quantize(x, scheme).transpose(0, 2, 3, 1), zeros)
    step = jax.jit(UPDATES[update], donate_argnums=0).lower(cache, normal(2, 4, 64), 7)
    memory = step.compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < 4096


def test_a_cache_is_the_carry_of_a_scan_under_vmap():
    scheme = Scheme("uint4", axis=0)

    def fill(x):
        def step(cache, i):
            return cache.at[i].set(x[i]), None

        return jax.lax.scan(step, jq.quantize(0 * x, scheme), jnp.arange(len(x)))[0]

    assert_same_tree(*run(jax.vmap(lambda x: (fill(x), jq.quantize(x, scheme))), normal(2, 3, 6)))


def test_a_traced_index_out_of_range_changes_nothing():
    q = jq.quantize(W, Scheme("uint8", axis=0))
    assert_same_tree(run(lambda q, i: q.at[i].set(100.0), q, 10), q)


def test_values_may_be_quantized_and_of_another_dtype():
    q = jq.quantize(W.astype(jnp.bfloat16), Scheme("int8", axis=0))
    row = jq.quantize(W[0], "int4")
    updated = q.at[2:4].set(row)
    assert updated.dtype == jnp.bfloat16
    assert_same_bits(values(updated)[3], values(jq.quantize(row, "int8").astype("bfloat16")))


@pytest.mark.parametrize(
    ("arguments", "index", "message"),
    [
        (["int8"], 0, "axis 0 .* 10 neighbours share a scale"),
        ([Scheme("int8", axis=0)], np.s_[:, :8], "axis 1 .* 35 neighbours share a scale"),
        ([Scheme("int8", block_size=8)], np.s_[:, 4:16], "8 neighbours share a scale"),
        ([Scheme("int4", axis=1)], np.s_[:, 3], "share bytes along axis 1"),
        ([Scheme("int4", axis=1)], np.s_[:, 3:], "cuts the packed bytes"),
        (["nvfp4"], 0, "second scale"),
        ([Scheme("uint8", axis=0), np.ones(10)], 0, "need zero points"),
        ([Scheme("uint8", axis=0), np.ones(10), 3], 0, "different groups"),
        ([Scheme("int8", axis=0)], 0, r"`values` has shape \(3,\), but the place has \(35,\)"),
    ],
)
def test_errors_name_the_cause(arguments, index, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jq.quantize(W, *arguments).at[index].set(np.ones(3)))


@pytest.mark.parametrize("format", ["uint8", "q4_1", "mxfp4"])
@pytest.mark.parametrize("run", [lambda fn: fn, jq.quantized], ids=["by hand", "quantized"])
def test_nan_and_inf_stay_in_their_groups(format, run):
    cache = jq.quantize(jnp.zeros((2, 96)), jq.Scheme(format, block_size=32))
    new = jnp.ones(96).at[jnp.array([3, 70])].set(jnp.array([jnp.nan, -jnp.inf]))
    cache = run(lambda cache: cache.at[1].set(new))(cache)
    groups = np.isnan(jq.dequantize(cache)).reshape(2, 3, 32).sum(-1)
    assert groups.tolist() == [[0, 0, 0], [32, 0, 32]]
    assert np.isnan(cache @ jnp.ones(96)).tolist() == [False, True]
