"""Which values share a scale."""

import numpy as np


def block_lengths(scheme, shape):
    """How far a group reaches along each axis."""
    axes = () if scheme.axis is None else np.atleast_1d(scheme.axis)
    blocks = np.broadcast_to(scheme.block_size or 1, len(axes))
    lengths = [1 if scheme.block_size else max(length, 1) for length in shape]
    lengths[: scheme.batch_dims] = [1] * scheme.batch_dims
    for axis, block in zip(axes, blocks, strict=True):
        lengths[axis if axis < 0 else axis + scheme.batch_dims] = int(block)
    return lengths


def group_shape(scheme, shape):
    return tuple(
        -(-n // block) for n, block in zip(shape, block_lengths(scheme, shape), strict=True)
    )


def per_group(ufunc, x, scheme):
    for axis, block in enumerate(block_lengths(scheme, x.shape)):
        x = ufunc.reduceat(x, np.arange(0, x.shape[axis], block), axis)
    return x


def spread(parameter, scheme, shape):
    """From one number, or one for each group, to one for each value."""
    parameter = np.broadcast_to(parameter, group_shape(scheme, shape))
    for axis, block in enumerate(block_lengths(scheme, shape)):
        parameter = parameter.take(np.arange(shape[axis]) // block, axis)
    return parameter
