"""Rectangular parts of arrays. Needs no TensorFlow."""

import math

Region = tuple[slice, ...]

BAND_ELEMENTS = 2**22
BAND_ALIGNMENT = 64  # No block of rounded weights and no panel of packed ones is cut there.


def overlap(first: Region, second: Region) -> Region | None:
    both = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return both if all(part.start < part.stop for part in both) else None


def within(part: Region, outer: Region) -> Region:
    """`part`, counted from the corner of `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, outer, strict=True)
    )


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def in_bands(region: Region, aligned: bool = False) -> list[Region]:
    """Cuts a region along its first axis, so that a large array is never held whole.

    A band's height is a multiple of `BAND_ALIGNMENT` if its size allows, or always if `aligned`.
    """
    if (size := math.prod(shape_of(region))) <= BAND_ELEMENTS:
        return [region]
    rows = region[0]
    height = BAND_ELEMENTS // (size // (rows.stop - rows.start))
    height = height - height % BAND_ALIGNMENT or (BAND_ALIGNMENT if aligned else height or 1)
    tops = range(rows.start, rows.stop, height)
    return [(slice(top, min(top + height, rows.stop)), *region[1:]) for top in tops]
