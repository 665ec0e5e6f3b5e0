"""The axes along which a call may be sharded.

A *factor*, in Shardy's sense, is one axis of the call that several arrays share. For a product
with weights stored as (N, K), the factors are the batch axes, the rows, N and K:

    x       (*batch, *rows, K)          data    (*batch, N, bytes of K)
    y       (*batch, *rows, N)          scale   (*batch, N, blocks of K)
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxquant._types.formats import CodeFormat, storage_bits, word_length
from jaxquant._types.groups import Extents, Shape, align_extents, group_shape


class Factors(NamedTuple):
    # For each operand and then each result: each axis's factor, or None if it stays whole.
    axes: Sequence[Sequence[int | None]]
    # For each factor: shards hold whole pieces, and a piece has whole blocks and whole bytes.
    pieces: Sequence[int]
    # Factors that may also be cut unevenly, since what XLA pads them with is never read back.
    paddable: Sequence[int]
    contracting: int | None  # The shards' results along it are summed.
    largest: int  # The operand that stays where it is if the arrays' shardings disagree.

    @classmethod
    def of(
        cls,
        arrays: Sequence[Any],
        axes: Sequence[Sequence[int | None]],
        most_pieces: Mapping[int, int],
        contracting: int | None = None,
        largest: int = 0,
    ) -> Self:
        """For arrays whose axes have these factors. An axis of length 1 broadcasts."""
        axes = [
            [None if n == 1 else factor for factor, n in zip(own, array.shape, strict=True)]
            for own, array in zip(axes, arrays, strict=True)
        ]
        lengths: dict[int, set[int]] = {}
        for own, array in zip(axes, arrays, strict=True):
            for factor, length in zip(own, array.shape, strict=True):
                if factor is not None:
                    lengths.setdefault(factor, set()).add(length)
        pieces = [
            math.gcd(most_pieces.get(factor, 0), *lengths.get(factor, [1]))
            for factor in range(max(lengths, default=-1) + 1)
        ]
        paddable = [f for f in lengths if lengths[f] == {pieces[f]} and f != contracting]
        return cls(axes, pieces, paddable, contracting, largest)


def elementwise(
    arrays: Sequence[Any], shape: Shape, extents: Extents = (), codes: CodeFormat | None = None
) -> Factors | None:
    """For arrays that have, along each axis of `shape`, an entry a value, a group or a byte.

    None if a last block or byte is short. XLA would gather that axis, and plain JAX need not.
    """
    blocks = zip(shape, align_extents(extents, len(shape)), strict=True)
    if any(block and block < length and length % block for length, block in blocks):
        return None
    if codes and math.prod(shape[-1:]) * storage_bits(codes) % 8:
        return None
    axes = [range(len(array.shape)) for array in arrays]
    return Factors.of(arrays, axes, whole_pieces(shape, extents, codes))


def by_groups(
    arrays: Sequence[Any], shape: Shape, extents: Extents, codes: CodeFormat | None = None
) -> Factors | None:
    """The same for a call that reduces each group. None if a group spans a whole axis."""
    spans = zip(group_shape(shape, extents), shape, strict=True)
    if any(groups == 1 < length for groups, length in spans):
        return None
    return elementwise(arrays, shape, extents, codes)


def whole_pieces(shape: Shape, extents: Extents, codes: CodeFormat | None) -> dict[int, int]:
    """Into how many equal pieces of whole blocks, bytes and words each long axis falls."""
    blocks = zip(shape, align_extents(extents, len(shape)), strict=True)
    pieces = {axis: piece_count(*pair) for axis, pair in enumerate(blocks) if pair[0] > 1}
    if codes and (last := len(shape) - 1) in pieces:
        byte_count, rest = divmod(shape[last] * storage_bits(codes), 8)
        pieces[last] = (
            1 if rest else math.gcd(pieces[last], byte_count, shape[last] // word_length(codes))
        )
    return pieces


def piece_count(length: int, block: int | None) -> int:
    """Parameters that serve the whole axis serve any part of it. A short last block stays last."""
    if block is None or block >= length:
        return length
    return 1 if length % block else length // block
