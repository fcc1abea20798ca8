"""PNG's row filters, undone. Each stores a byte as its difference from a prediction made of its neighbours."""

import numba
import numpy as np

from torchcorn.records.pixels.compiled import Loop

_NONE, _LEFT, _ABOVE, _AVERAGE, _PAETH = range(5)


def compiled(cache: bool) -> Loop:
    return numba.njit(["(uint8[:, ::1], intp)"], nogil=True, cache=cache)(_unfilter)


def _unfilter(rows: np.ndarray, channels: int) -> np.ndarray:
    """From rows that each start with the number of their filter, to rows of pixels."""
    height, length = len(rows), rows.shape[1] - 1
    pixels = np.empty((height, length), np.uint8)
    lines = np.zeros((2, channels + length), np.uint8)  # this row and the last, each behind one black pixel
    for y in range(height):
        kind, stored, result = rows[y, 0], rows[y, 1:], pixels[y]
        left, corner = lines[y % 2], lines[1 - y % 2]
        line, above = left[channels:], corner[channels:]
        if kind == _NONE:
            for x in range(length):
                line[x] = stored[x]
        elif kind == _LEFT:
            for x in range(length):
                line[x] = stored[x] + left[x]
        elif kind == _ABOVE:
            for x in range(length):
                line[x] = stored[x] + above[x]
        elif kind == _AVERAGE:
            for x in range(length):
                line[x] = stored[x] + (left[x] + above[x]) // 2
        elif kind == _PAETH:
            for x in range(length):
                line[x] = stored[x] + _paeth(np.int64(left[x]), np.int64(above[x]), np.int64(corner[x]))
        else:
            raise ValueError("unknown filter")
        for x in range(length):
            result[x] = line[x]
    return pixels


@numba.njit(inline="always")
def _paeth(left: np.int64, above: np.int64, corner: np.int64) -> np.int64:
    """The neighbour nearest to left + above - corner. Masks stand for branches, which noise would mispredict.

    Of left and above, that is the greater if the corner lies in the lowest third between them or below, the lesser
    if it lies in the highest third or above, and else the corner.
    """
    low, high, place = min(left, above), max(left, above), 3 * corner - above - left
    lesser_or_corner = low ^ (low ^ corner) & (place - high) >> 63
    return high ^ (high ^ lesser_or_corner) & (low - place) >> 63
