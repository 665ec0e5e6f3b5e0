"""A moved `QArray` holds the bits that NumPy's move of its values holds."""

import contextlib
import dataclasses
import itertools
import math
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from hypothesis import note
from movable import TRELLISES, any_case, for_some, run, whole_slice
from operations import assert_same_tree, normal
from qarray_samples import W, values

import jaxquant as jq
from jaxquant import QArray, Scheme
from jaxquant._ops.moves.codes import broadcast_to
from jaxquant._ops.moves.index import dynamic_slice
from jaxquant._ops.moves.leaves import spread
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._types.declined import DeclinedError


def check(case, moves):
    """`moves(q)` yields pairs of a moved QArray and a function that moves its values alike."""
    on_values = []

    def traced(x):
        q = case.quantize(x)
        moved, on_values[:] = zip(*moves(q), strict=True)
        return jq.dequantize(q), moved, [jq.dequantize(q) for q in moved]

    before, moved, after = run(traced, case.x)
    for q, actual, move in zip(moved, after, on_values, strict=True):
        assert_same_bits(actual, move(np.asarray(before)), repr(q))
        assert q.shape == actual.shape
    return moved


def any_shape(random, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(random.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return random.sample([*shape, size], len(shape) + 1)


def any_index(random, case):
    """Integers and slices, and at most one array."""
    index = [
        whole_slice(random, case, axis) if random.random() < 0.6 else random.randrange(-n, n)
        for axis, n in enumerate(case.shape)
    ]
    axis, shape = random.randrange(len(index)), random.choice([(), (1,), (5,), (2, 3)])
    index[axis] = np.reshape(random.choices(range(case.shape[axis]), k=math.prod(shape)), shape)
    note(index)
    return tuple(index)


def groups_stay_whole(case, shape):
    """Whether the groups are the tiles of a regular grid in `shape`."""
    grid = np.indices(case.shape) // np.reshape(case.groups, (-1,) + (1,) * len(case.shape))
    group = np.ravel_multi_index(tuple(grid), case.shape).reshape(shape)
    tile = np.argwhere(group == 0).max(axis=0) + 1
    tiles = np.ravel_multi_index(tuple(np.indices(shape) // tile.reshape(-1, *tile * 0 + 1)), shape)
    pairs = set(zip(group.flat, tiles.flat, strict=True))
    return len(pairs) == len(np.unique(group)) == len(np.unique(tiles))


@for_some(8)
def test_reshape(random):
    case = any_case(random)

    def moves(q):
        yield q.reshape(1, *q.shape, 1), lambda x: x[None, ..., None]
        for shape in (any_shape(random, q.size) for _ in range(4)):
            note(shape)
            with contextlib.suppress(DeclinedError):
                yield q.reshape(shape), lambda x, shape=shape: x.reshape(shape)

    check(case, moves)


@for_some(25)
def test_reshape_succeeds_where_groups_stay_whole(random):
    case = any_case(random)

    def try_shapes(x):
        q = case.quantize(x)
        for shape in (any_shape(random, q.size) for _ in range(6)):
            try:
                assert q.reshape(shape).shape == tuple(shape)
            except DeclinedError as error:
                assert "would cut its groups" in str(error)
                assert not groups_stay_whole(case, shape), shape

    jax.eval_shape(try_shapes, case.x)


@for_some(8)
def test_indexing(random):
    case = any_case(random)
    indices = [any_index(random, case) for _ in range(2)]
    check(case, lambda q: [(q[index], lambda x, index=index: x[index]) for index in indices])


@for_some(6)
def test_take_and_dynamic_slice(random):
    case = any_case(random)
    axis = random.randrange(-len(case.shape), len(case.shape))
    rows = np.reshape(random.choices(range(case.shape[axis]), k=6), (2, 3))
    lengths = [random.choice([n, random.randint(0, n)]) for n in case.shape]
    starts = [random.randint(-1, n) for n in case.shape]
    note((axis, starts, lengths))
    clamped = np.clip(starts, 0, np.subtract(case.shape, lengths))
    window = tuple(map(slice, clamped, clamped + lengths))

    def moves(q):
        yield q.take(rows, axis), lambda x: x.take(rows, axis)
        yield dynamic_slice(q, list(map(jnp.int32, starts)), lengths), lambda x: x[window]

    check(case, moves)


@for_some(6)
def test_storage_can_change_under_the_same_values(random):
    case = any_case(random)
    ndim = len(case.shape)
    axes, axis = random.sample(range(ndim), ndim), random.randrange(ndim)

    def moves(q):
        yield stored_as(q, axes).transpose(axes), lambda x: x.transpose(axes)
        yield spread(q, axis), lambda x: x

    restored, spread_out = check(case, moves)
    assert not restored._layout.order
    assert {leaf.shape[axis] for leaf in jax.tree.leaves(spread_out)[1:]} == {case.x.shape[axis]}


@for_some(6)
def test_concatenate(random):
    case = any_case(random)
    ndim = len(case.shape)
    axis, axes = random.randrange(ndim), random.sample(range(ndim), ndim)
    block = case.groups[axis] if case.scheme.block_size else 1
    whole_blocks = (slice(None),) * axis + (slice(case.shape[axis] // block * block),)
    head = (5 * case.x).transpose(case.order)[whole_blocks].transpose(np.argsort(case.order))
    note((axis, axes))

    def traced(head, x):
        parts = [case.quantize(head), stored_as(case.quantize(x), axes)]
        return jq.dequantize(jq.concatenate(parts, axis)), list(map(jq.dequantize, parts))

    actual, parts = run(traced, head, case.x)
    assert_same_bits(actual, np.concatenate(parts, axis))


@for_some(4)
def test_a_trellis_keeps_its_values_or_declines(random):
    case = any_case(random, TRELLISES)
    ndim, size = len(case.shape), case.x.size
    axes, axis = random.sample(range(ndim), ndim), random.randrange(ndim)
    rows = random.choices(range(case.shape[axis]), k=32)
    lengths = [random.choice([n, min(n, 32)]) for n in case.shape]
    window = tuple(
        slice(min(1, n - m), min(1, n - m) + m) for n, m in zip(case.shape, lengths, strict=True)
    )
    whole = tuple(whole_slice(random, case, axis) for axis in range(ndim))
    # Each serves a QArray and its values alike, unless it comes with another for the values.
    attempts = [
        *((operator.itemgetter(any_index(random, case)),) for _ in range(3)),
        *((operator.methodcaller("reshape", any_shape(random, size)),) for _ in range(3)),
        (operator.methodcaller("reshape", -1, 32),),
        (operator.methodcaller("take", rows, axis),),
        (lambda q: stored_as(q, axes), lambda x: x),
        (lambda q: dynamic_slice(q, [jnp.int32(1)] * ndim, lengths), lambda x: x[window]),
        (lambda q: jq.concatenate([q, q], axis), lambda x: np.concatenate([x, x], axis)),
    ]

    def moves(q):
        yield q[whole], lambda x: x[whole]
        yield broadcast_to(q, (2, *q.shape)), lambda x: np.stack([x, x])
        for attempt in attempts:
            with contextlib.suppress(DeclinedError):
                yield attempt[0](q), attempt[-1]

    check(case, moves)


@for_some(6)
def test_moved_arrays_can_be_stored_and_multiplied(tmp_path, random):
    case = any_case(random)
    index, shape = any_index(random, case), any_shape(random, case.x.size)

    def traced(x):
        q = case.quantize(x)
        moved = [q[index].reshape(1, *q[index].shape)]
        with contextlib.suppress(DeclinedError):
            moved.append(q.reshape(shape))
        with contextlib.suppress(DeclinedError):
            moved.append(jq.concatenate([q, case.quantize(3 * x)], random.randrange(q.ndim)))
        q = random.choice(moved)
        note(q)
        rebuilt = QArray.from_codes(q.codes, q.scheme, q.params)
        return q, jq.dequantize(q), jq.dequantize(rebuilt), q @ normal(q.shape[-1], 3)

    q, dequantized, rebuilt, product = run(traced, case.x)
    assert_same_bits(rebuilt, dequantized)
    w, right = np.asarray(dequantized, np.float64), normal(q.shape[-1], 3)
    assert np.all(np.abs(np.asarray(product) - w @ right) <= 1e-5 * (np.abs(w) @ np.abs(right)))
    jq.save(tmp_path / "q", q)
    assert_same_tree(jq.load(tmp_path / "q"), q)
    assert_same_tree(pickle.loads(pickle.dumps(q)), q)


def test_reshape_repeats_scales_but_not_for_every_value():
    q = jax.eval_shape(lambda: jq.quantize(jnp.ones((3, 4, 8)), Scheme("int8", axis=1)))
    assert jax.eval_shape(lambda q: q.reshape(12, 8), q).scale.shape == (12, 1)
    with pytest.raises(ValueError, match="would cut its groups"):
        jax.eval_shape(lambda q: q[..., 0].reshape(12), q)


def test_transposes_and_astype_share_the_leaves():
    q = jq.quantize(normal(2, 3, 6), Scheme("uint4", axis=1, block_size=2))
    narrow = q.astype("bfloat16")
    assert narrow.data is q.mT.data is q.transpose(1, -1, 0).data is q.data
    assert_same_bits(values(narrow), values(q).astype(jnp.bfloat16))
    assert_same_bits(values(q.transpose((1, -1, 0)).mT), values(q).transpose(1, 0, 2))


def test_moves_under_vmap_and_scan():
    def move(q):
        q = jq.concatenate([q.mT.reshape(2, 4, 6), q.reshape(2, 4, 6)[:1]]).take([2, 0], axis=0)
        return jq.dequantize(q), q

    def mapped(x):
        stack = jq.quantize(x, Scheme("int4", axis=0))
        results = jax.lax.map(move, stack), jax.vmap(move)(stack)
        return jq.dequantize(stack), *[(y, jq.dequantize(q)) for y, q in results]

    x, *results = run(mapped, normal(3, 6, 8))
    x = np.asarray(x)
    expected = np.stack([x.reshape(3, 2, 4, 6)[:, 0], x.mT.reshape(3, 2, 4, 6)[:, 0]], axis=1)
    for actual in itertools.chain(*results):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    "scheme", [Scheme("int8", axis=(0, 1)), Scheme("int4", axis=0, batch_dims=1)], ids=str
)
@pytest.mark.parametrize("batch", [1, 3])
def test_reordered_rows_can_be_the_carry_of_a_loop(scheme, batch):
    q = jax.eval_shape(lambda: jq.quantize(jnp.ones((batch, 4, 8)), scheme))
    assert jax.eval_shape(lambda q: q[jnp.arange(batch)], q).scheme == q.scheme


def test_rows_of_a_transpose_can_be_mapped_over():
    q = jq.quantize(W, Scheme("int4", axis=1))
    actual = run(lambda q: jax.vmap(jq.dequantize)(q.T[[4, 1]]), q)
    assert_same_bits(actual, values(q).T[[4, 1]])


def test_an_ellipsis_parts_indices_as_in_numpy():
    q, index = jq.quantize(normal(2, 3, 4), "int8"), np.s_[:, [2, 0, 1], ..., 3]
    assert_same_bits(values(q[index]), values(q)[index])


def test_arrays_of_no_values_or_no_axes():
    q = jq.quantize(W, Scheme("uint4", block_size=8))
    stack = jax.vmap(jax.vmap(lambda x: jq.quantize(x, "int4")))(W[:2, :3])

    def moves(q, stack):
        return [q[:0].reshape(5, 0, 2), q[3, 4].reshape(1, 1).reshape(()), stack.T.reshape(-1)]

    actual = run(lambda *qs: list(map(jq.dequantize, moves(*qs))), q, stack)
    assert_same_tree(actual, moves(values(q), values(stack)))


def test_joining_arrays_of_which_some_have_zero_points():
    parts = [jq.quantize(W, Scheme("int4", symmetric=symmetric)) for symmetric in (True, False)]
    actual = run(lambda parts: jq.dequantize(jq.concatenate(parts, 1)), parts)
    assert_same_bits(actual, np.concatenate(list(map(values, parts)), 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WithOffsets(QArray):
    offset: jax.Array


def test_the_parameters_of_a_subclass_move_with_the_scales():
    def moves(x):
        plain = jq.quantize(x, Scheme("int4", block_size=4))
        q = WithOffsets(**vars(plain), offset=-plain.scale)
        with pytest.raises(ValueError, match="another parameter"):
            q.at[0].set(0.0)
        return q.reshape(2, -1), q.T[[3, 5]], q[:, 4:], jq.concatenate([q, q[1:]])

    for q in run(moves, normal(4, 8)):
        assert_same_bits(q.offset, -np.asarray(q.scale))


@pytest.mark.parametrize(
    ("move", "error", "message"),
    [
        (lambda q: q.reshape(-1), ValueError, "would cut its groups"),
        (lambda q: q.reshape(4, -1), ValueError, r"cannot take the shape \(4, -1\)"),
        (lambda q: q.reshape(-1, -1), ValueError, "cannot take the shape"),
        (lambda q: q.reshape(10, 35.0), TypeError, "`shape`"),
        (lambda q: q.transpose(0, 0), ValueError, "each of 2 axes once"),
        (lambda q: q.transpose(0, 2), ValueError, "has 2 axes"),
        (lambda q: q[0].mT, ValueError, "two axes"),
        (lambda q: q.astype("int8"), (TypeError, ValueError), "`dtype`"),
        (lambda q: q.take([0], axis=2), ValueError, "has 2 axes"),
        (lambda q: q.take([35], axis=1), IndexError, "out of range"),
        (lambda q: jq.concatenate([q, q], 1), ValueError, "multiple of 8"),
        (lambda q: jq.concatenate([q, q[:, :8]]), ValueError, "only along axis 0"),
        (lambda q: jq.concatenate([q, jq.quantize(W, "int4")]), ValueError, "their blocks"),
        (lambda q: jq.concatenate([q, q.astype("float16")]), ValueError, "a dtype"),
        (lambda q: jq.concatenate([q, W]), TypeError, "nothing else"),
        (lambda q: jq.concatenate([]), TypeError, "one or more"),
    ],
)
def test_errors_name_the_cause(move, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: move(jq.quantize(W, Scheme("int4", block_size=8))))
