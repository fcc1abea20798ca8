"""Pillow's antialiased bicubic resize, bit for bit, in loops that the compiler can vectorise.

An output is a weighted sum of neighbouring inputs, with weights in 22-bit fixed point, one axis after the other and
rounded to bytes in between. Down the columns, one weight multiplies a whole row at once. Sums along a row suit no
vector unit, so for them a strip of rows is transposed first. That pass leaves its result transposed.
"""

from typing import Any

import numba
import numpy as np
from PIL import Image

from torchcorn.records.pixels.compiled import Loop

Box = tuple[int, int, int, int]  # left, top, right, bottom
_BITS = 22
_STRIP = 128  # rows at a time, so that their transposed copy stays in the cache


def compiled(cache: bool) -> Loop | None:
    """A function from contiguous uint8 HWC pixels, a (width, height) and a box to the resized pixels."""
    types: Any = numba.types
    rows = types.Array(types.uint8, 2, "C", readonly=True)
    words = types.Array(types.uint64, 2, "A", readonly=True, aligned=False)
    options: dict[str, Any] = {"nogil": True, "cache": cache, "error_model": "numpy"}
    along_rows = numba.njit([(rows, words, *[types.intp] * 4)], **options)(_along_rows)
    down_columns = numba.njit([(rows, *[types.intp] * 3)], **options)(_down_columns)

    def transposing(rows: np.ndarray, channels: int, start: int, stop: int, size: int) -> np.ndarray:
        return along_rows(rows, rows[:, : rows.shape[1] // 8 * 8].view("<u8"), channels, start, stop, size)

    def resize(pixels: np.ndarray, size: tuple[int, int], box: Box) -> np.ndarray:
        (height, width, channels), (left, top, right, bottom) = pixels.shape, box
        rows = pixels.reshape(height, -1)
        if height - size[1] > max(0, 2 * (width - size[0])):  # Pillow's choice of the first axis
            result = transposing(down_columns(rows, top, bottom, size[1]), channels, left, right, size[0]).T.copy()
        else:
            result = transposing(transposing(rows, channels, left, right, size[0]), 1, top, bottom, size[1])
        return result.reshape(size[1], size[0], channels)

    # Pillow's versions differ in which axis they take first, and a photo's pixels must not depend on its turn.
    noise = np.random.default_rng(0).integers(0, 256, (45, 30, 3), np.uint8)
    for size in (9, 9), (20, 25), (20, 24), (40, 50):
        if not np.array_equal(resize(noise, size, (0, 0, 30, 45)), np.asarray(Image.fromarray(noise).resize(size))):
            return None
    return resize


def _down_columns(rows: np.ndarray, start: int, stop: int, size: int) -> np.ndarray:
    """Bring rows `start` to `stop` to `size` rows."""
    firsts, weights = _weights(len(rows), start, stop, size)
    result, sums = np.empty((size, rows.shape[1]), np.uint8), np.empty(rows.shape[1], np.int32)
    for output in range(size):
        _weigh(rows[firsts[output] :], 1, weights[output], sums, len(sums))
        _round(sums, result[output], len(sums))
    return result


def _along_rows(rows: np.ndarray, words: np.ndarray, channels: int, start: int, stop: int, size: int) -> np.ndarray:
    """Bring pixels `start` to `stop` of each row to `size`, transposed. `words` is `rows`, eight bytes at a time."""
    count, length = rows.shape
    firsts, weights = _weights(length // channels, start, stop, size)
    result = np.empty((size * channels, count), np.uint8)
    strip = np.empty((length, _STRIP), np.uint8)
    gathered, sums = np.zeros(_STRIP, np.uint64), np.empty(_STRIP, np.int32)
    for top in range(0, count, _STRIP):
        height = min(_STRIP, count - top)
        for word in range(length // 8):
            column = words[top:, word]
            for row in range(height):
                gathered[row] = column[row]
            for byte in range(8):
                line = strip[8 * word + byte]
                for row in range(_STRIP):
                    line[row] = gathered[row] >> np.uint64(8 * byte)
        for byte in range(length // 8 * 8, length):
            for row in range(height):
                strip[byte, row] = rows[top + row, byte]
        for output in range(size):
            for channel in range(channels):
                _weigh(strip[firsts[output] * channels + channel :], channels, weights[output], sums, _STRIP)
                _round(sums, result[output * channels + channel, top:], height)
    return result


@numba.njit(inline="always")
def _weigh(lines: np.ndarray, step: int, weights: np.ndarray, sums: np.ndarray, length: int) -> None:
    """Sum every `step`-th line, four at a time. Those past the last have no weight, so any line stands in."""
    for at in range(length):
        sums[at] = 1 << _BITS - 1
    last = len(lines) - 1
    for tap in range(0, len(weights), 4):
        a, b = lines[min(tap * step, last)], lines[min((tap + 1) * step, last)]
        c, d = lines[min((tap + 2) * step, last)], lines[min((tap + 3) * step, last)]
        wa, wb, wc, wd = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
        for at in range(length):
            sums[at] += a[at] * wa + b[at] * wb + c[at] * wc + d[at] * wd


@numba.njit(inline="always")
def _round(sums: np.ndarray, line: np.ndarray, length: int) -> None:
    for at in range(length):
        line[at] = min(max(np.int32(sums[at] >> _BITS), np.int32(0)), np.int32(255))


@numba.njit(error_model="numpy")
def _weights(extent: int, start: int, stop: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each output's first input, and its weights from there on, filled up with zeros to a multiple of four."""
    scale = (stop - start) / size
    spread = max(scale, 1.0)
    taps = 4 * int(np.ceil(spread))
    firsts, weights, exact = np.empty(size, np.intp), np.zeros((size, taps), np.int32), np.empty(taps)
    for output in range(size):
        centre = start + (output + 0.5) * scale
        firsts[output] = first = max(int(centre - 2 * spread + 0.5), 0)
        used, total = min(min(int(centre + 2 * spread + 0.5), extent) - first, taps), 0.0
        for tap in range(used):
            x = abs((tap + first - centre + 0.5) * (1 / spread))
            exact[tap] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2 else 0.0
            total += exact[tap]
        for tap in range(used):
            weight = exact[tap] / total * (1 << _BITS)
            weights[output, tap] = int(weight + (0.5 if weight >= 0 else -0.5))
    return firsts, weights
