"""Calls of the package, each paired with what the reference says it must return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import reference
from bits import assert_same_bits
from value_samples import given_params, near_ties, weights

import jaxquant as jq


class Case(NamedTuple):
    """`function(*arguments)` must equal `expected`, leaf for leaf."""

    note: str
    function: Callable
    arguments: tuple
    expected: Any


def check(*cases):
    """Runs all cases in one program, which compiles much faster than one program each."""
    __tracebackhide__ = True
    assert cases

    def run_all(arguments):
        return [case.function(*each) for case, each in zip(cases, arguments, strict=True)]

    for case, result in zip(cases, jax.jit(run_all)([c.arguments for c in cases]), strict=True):
        actual, structure = jax.tree.flatten_with_path(result)
        assert structure == jax.tree.structure(case.expected), case.note
        first = case.arguments[0]
        for (path, leaf), expected in zip(actual, jax.tree.leaves(case.expected), strict=True):
            inputs = first if getattr(first, "shape", None) == leaf.shape else None
            note = f"{case.note} {jax.tree_util.keystr(path)}:"
            assert_same_bits(leaf, expected, note, inputs=inputs)


def key_and_bits(rounding, shape):
    if rounding != "stochastic":
        return None, None
    key = jax.random.key(7)
    # Bits depend on the flat index alone, so a few sizes serve all shapes without compiling.
    size = int(np.prod(shape))
    bits = jax.random.bits(key, (max(1 << size.bit_length(), 1 << 17),), np.uint32)
    return key, np.asarray(bits)[:size].reshape(shape)


def cast_case(x, target, rounding=None, overflow=None):
    key, random = key_and_bits(rounding, x.shape)
    return Case(
        f"{x.dtype}{list(x.shape)} to {target}, {rounding}, {overflow}",
        lambda x, key: jq.cast(x, target, rounding=rounding, overflow=overflow, key=key),
        (x, key),
        reference.cast(x, target, rounding, overflow, random),
    )


def stored(codes, scheme):
    """What `QArray.data` holds for these codes."""
    format = reference.format_of(scheme.format)
    data = reference.pack(codes, format.bits, dense=scheme.format in reference.TRELLISES)
    if format.bits > 6:
        signed = isinstance(format, reference.Int) and format.signed
        data = data.view(f"{'i' if signed else 'u'}{data.size // np.size(codes)}")
    return data if np.ndim(codes) else data.reshape(())


def stored_params(params, scheme):
    """`params` in the types that a `QArray` keeps them in."""
    scale, zero_point, tensor_scale = params
    if zero_point is not None:
        format = reference.format_of(scheme.format)
        zero_point = zero_point.astype(f"{'i' if format.signed else 'u'}{-(-format.bits // 8)}")
    return jq.QParams(np.asarray(scale).astype(scheme.scale_dtype), zero_point, tensor_scale)


def quantize_case(x, scheme, params=None, rounding=None):
    """The stored codes. Without `params`, also the calibrated parameters."""
    key, random = key_and_bits(rounding, x.shape)
    used = params or reference.calibrate(x, scheme)

    def function(x, given, key):
        q = jq.quantize(x, scheme, given, rounding=rounding, key=key)
        return q.data, None if params else q.params

    data = stored(reference.quantize(x, scheme, used, rounding, random), scheme)
    return Case(
        f"quantize {x.dtype}{list(x.shape)}, {scheme}, {rounding}",
        function,
        (x, params and stored_params(params, scheme), key),
        (data, None if params else stored_params(used, scheme)),
    )


def fake_quantize_case(x, scheme, params=None, rounding=None):
    key, random = key_and_bits(rounding, x.shape)
    used = params or reference.calibrate(x, scheme)
    return Case(
        f"fake_quantize {x.dtype}{list(x.shape)}, {scheme}, {rounding}",
        lambda x, given, key: jq.fake_quantize(x, scheme, given, rounding=rounding, key=key),
        (x, params and stored_params(params, scheme), key),
        reference.fake_quantize(x, scheme, used, rounding, random),
    )


def dequantize_case(codes, scheme, params, dtype="float32", bias=None, fused=False):
    def function(data, params, bias):
        q = jq.QArray.from_packed(data, codes.shape, scheme, params)
        return jq.dequantize(q, dtype, bias=bias, fused=fused)

    return Case(
        f"dequantize {list(codes.shape)} to {dtype}, {scheme}, "
        f"bias {None if bias is None else np.shape(bias)}, fused {fused}",
        function,
        (stored(codes, scheme), stored_params(params, scheme), bias),
        reference.dequantize(codes, scheme, params, dtype, bias, fused),
    )


def round_trip_cases(scheme, shape, dtype="float32", rounding=None):
    """Quantize with given parameters, and dequantize what that gives."""
    params = given_params(scheme, shape)
    x = near_ties(scheme, shape, params, dtype)
    return (
        quantize_case(x, scheme, params, rounding),
        dequantize_case(reference.quantize(x, scheme, params), scheme, params, dtype),
    )


def calibrated_case(scheme, shape, dtype="float32", rounding=None):
    return quantize_case(weights(scheme, shape, dtype), scheme, rounding=rounding)
