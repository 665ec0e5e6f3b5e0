"""Which values share a scale."""

Shape = tuple[int, ...]

# For each of an array's last axes, how many neighbours share parameters; None is the whole axis.
# Any axes before these have an extent of 1, which is how `vmap` adds its own.
Extents = tuple[int | None, ...]


def align_extents(extents: Extents, ndim: int) -> Extents:
    return ((1,) * ndim + extents)[len(extents) :]


def group_shape(shape: Shape, extents: Extents) -> Shape:
    """The shape of an array with one entry for each group."""
    return tuple(
        1 if extent is None else (length + extent - 1) // extent
        for length, extent in zip(shape, align_extents(extents, len(shape)), strict=True)
    )
