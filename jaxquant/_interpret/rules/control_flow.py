"""Loops and branches. Weights that only go in are closed over, and may have any structure."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.shardings import spec_of
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.rules.lookups import indexed
from jaxquant._interpret.tracked import (
    Origin,
    Tracked,
    Value,
    gathered,
    has_axes,
    has_origin,
    values_of,
)
from jaxquant._types.declined import DeclinedError

# The form of the results of one round of a loop, from the values that it carries.
Round = Callable[[list[Value]], list[Any]]


@rule("scan", needs_axes=False)
def _scan(
    site: Site, *values: Any, jaxpr: Any, length: int, reverse: bool, unroll: Any, **counts: Any
) -> list[Value]:
    consts, init, xs = parts_of_scan(values, **counts)
    if not length:
        raise DeclinedError("its loop has no steps")

    is_unrolled = site.handler.unrolls and any(map(has_axes, xs))

    def arguments(carry: list[Value], index: Any, rows: Any) -> list[Value]:
        # A product reads its layer where it lies in the stack, which `scan` would copy it from.
        pairs = zip(xs, rows, strict=True)
        layer = [indexed(x, 0, index) if has_axes(x) else row for x, row in pairs]
        return [*consts, *carry, *layer]

    def body(carry: list[Value], row: Any) -> tuple[list[Value], list[Value]]:
        interpreter = site.interpreter.in_loop(row[0], length)
        run = interpreter.evaluate if is_unrolled else interpreter.replay
        results = run(jaxpr, *arguments(carry, *row))
        return _like(site, results, carry), list(map(gathered, results[len(carry) :]))

    def first_round(carry: list[Value]) -> list[Any]:
        row = jax.tree.map(lambda x: x[0], inputs)
        interpreter = site.interpreter.in_loop(row[0], length)
        return interpreter.trace(jaxpr, *arguments(carry, *row)).results

    inputs = jnp.arange(length, dtype=jnp.int32), [None if has_axes(x) else x for x in xs]
    init, results = _carried(site, first_round, init)
    if is_unrolled:
        carry, ys = _unrolled(body, init, inputs[1], length, reverse)
    else:
        carry, ys = lax.scan(body, init, inputs, reverse=reverse, unroll=unroll)
    return [*_last(carry, results), *(_stacked(y) if has_axes(y) else y for y in ys)]


@rule("while", needs_axes=False)
def _while(
    site: Site, *values: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Value]:
    for_cond, for_body, init = _parts(values, cond_nconsts, body_nconsts)
    if cond_jaxpr.out_avals[0].shape:
        raise DeclinedError("its loop is mapped, and ends at different steps")

    def first_round(carry: list[Value]) -> list[Any]:
        interpreter = site.interpreter.in_loop(jnp.int32(0), None)
        return interpreter.trace(body_jaxpr, *for_body, *carry).results

    def goes_on(state: tuple[jax.Array, list[Value]]) -> jax.Array:
        return values_of(site.interpreter.replay(cond_jaxpr, *for_cond, *state[1])[0])

    def body(state: tuple[jax.Array, list[Value]]) -> tuple[jax.Array, list[Value]]:
        step, carry = state
        results = site.interpreter.in_loop(step, None).replay(body_jaxpr, *for_body, *carry)
        return step + 1, _like(site, results, carry)

    init, results = _carried(site, first_round, init)
    return _last(lax.while_loop(goes_on, body, (jnp.int32(0), init))[1], results)


@rule("cond", needs_axes=False)
def _cond(site: Site, index: Any, *values: Value, branches: Sequence[Any]) -> list[Value]:
    outcomes = [site.interpreter.trace(jaxpr, *values).results for jaxpr in branches]
    forms = [_common_form(results) for results in zip(*outcomes, strict=True)]

    def branch(jaxpr: Any) -> list[Value]:
        return _like(site, site.interpreter.replay(jaxpr, *values), forms)

    return lax.switch(values_of(index), [partial(branch, jaxpr) for jaxpr in branches])


def _unrolled(body: Any, carry: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    """`lax.scan` as a loop in Python. `body` is given each step's index too."""
    ys = {}
    for index in range(length)[:: -1 if reverse else 1]:
        carry, ys[index] = body(carry, (index, jax.tree.map(operator.itemgetter(index), xs)))
    return carry, jax.tree.map(lambda *rows: jnp.stack(rows), *(ys[i] for i in range(length)))


def _parts(values: Sequence[Any], first: int, second: int) -> tuple[list[Any], ...]:
    return (
        list(values[:first]),
        list(values[first : first + second]),
        list(values[first + second :]),
    )


def parts_of_scan(values: Sequence[Any], **counts: Any) -> tuple[list[Any], ...]:
    """The constants, the carry and the arrays that are scanned over."""
    if "ft_in" in counts:
        return _parts(values, *map(len, counts["ft_in"].unpack()[:2]))
    if {"num_consts", "num_carry"} <= counts.keys():
        return _parts(values, counts["num_consts"], counts["num_carry"])
    raise DeclinedError("the rule for `scan` does not cover this version of JAX")


def _carried(site: Site, first_round: Round, init: list[Value]) -> tuple[list[Value], list[Any]]:
    """The first carry of a loop, and the form in which a round gives it back.

    A weight stays packed only if each round gives it back so.
    """
    carry = [gathered(value) if has_origin(value) else values_of(value) for value in init]
    while followed := [i for i, value in enumerate(carry) if has_origin(value)]:
        results = first_round(carry)
        changed = [i for i in followed if not _is_alike(carry[i], results[i])]
        if not changed:
            return carry, results[: len(carry)]
        for i in changed:
            carry[i] = site.dequantized(carry[i], "its loop replaces it with another kind of array")
    return carry, carry


def _last(carry: Sequence[Any], results: Sequence[Any]) -> list[Value]:
    """The last carry of a loop, which may come from what any round gave back."""
    pairs = zip(carry, results, strict=True)
    return [_either(last, result) if has_axes(last) else last for last, result in pairs]


def _either(first: Tracked, *others: Tracked) -> Tracked:
    """`first`, standing for any of them."""
    origins = dict.fromkeys(origin for w in (first, *others) for origin in w.origins)
    is_altered = any(w.is_altered for w in (first, *others))
    return first.replace(origins=tuple(origins), is_altered=is_altered)


def _is_alike(a: Any, b: Any) -> bool:
    def form(w: Tracked) -> Any:
        leaves, structure = jax.tree.flatten((w.array, w.adapter, w.labels))
        return (
            structure,
            w.activations,
            [(leaf.shape, leaf.dtype, spec_of(leaf)) for leaf in leaves],
        )

    if has_axes(a) and has_axes(b):
        return form(a) == form(b)
    return all(has_origin(w) and not has_axes(w) for w in (a, b))


def _common_form(results: Sequence[Any]) -> Any:
    """A result of `cond` stays packed if it has the same form from every branch."""
    return _either(*results) if all(_is_alike(results[0], y) for y in results) else None


def _like(site: Site, results: Sequence[Value], forms: Sequence[Any]) -> list[Value]:
    """The first `results`: weights where `forms` has weights, and floats elsewhere."""

    def like(result: Any, form: Any) -> Any:
        if has_origin(form):
            known = {"is_altered": form.is_altered, "is_repeated": form.is_repeated}
            return result.gathered().replace(origins=form.origins, **known)
        return site.dequantized(result, "it takes the place of another kind of array")

    return list(map(like, results, forms))


def _stacked(w: Tracked) -> Tracked:
    """`w`, whose leaves `scan` has given a first axis. It stands for those that were indexed."""
    origins = []
    for leaf, axes in w.origins:
        dropped = set(range(len(leaf.shape))).difference(*axes)
        origins.append(
            Origin(leaf, (tuple(a for a in sorted(dropped) if leaf.shape[a] > 1), *axes))
        )
    return w.replace(origins=tuple(origins))
