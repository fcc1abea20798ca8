"""Between a block of the weight, as torch stores it, and its values at Winograd's points.

The points are four times the size of the taps, and a wide layer's outgrow every cache. Working them out a block at a
time, as they are needed, costs less than reading them from memory, and nothing is kept that could go stale.

A block at one point is a matrix of strips, [strip][depth][STRIP]. Its depth is the channels and its columns are the
filters, or for the gradients the other way round.
"""

from typing import NamedTuple

from torchcorn.kernels.native.base.jit import Kernel, helper
from torchcorn.kernels.native.base.simd import (
    LANES,
    STRIP,
    Floats,
    at_least,
    load,
    magnitude,
    prefetch,
    splat,
    store,
    where,
)
from torchcorn.kernels.native.base.spans import transpose
from torchcorn.kernels.native.tiles.transforms import filter_from_points, filter_to_points
from torchcorn.kernels.winograd_matrices import SIZES

TAPS_SIZE = LANES * max(SIZES) ** 2 * LANES  # floats of scratch space
_FILTERS_AHEAD = 4
_ROUNDING = 2e-6  # of the largest tap in the gradient of one filter's one channel


class Weight(NamedTuple):
    """OIHW or, with `channels_last`, OHWI. Channels and filters are multiples of LANES."""

    data: Floats
    channels: int
    size: int
    channels_last: bool


class Points(NamedTuple):
    data: Floats
    point_stride: int
    first_row: int
    depth: int
    first_column: int
    columns: int


@helper
def _place(points: Points, row: int, column: int) -> Floats:
    strip, lane = divmod(column, STRIP)
    return points.data + ((strip * points.depth + row) * STRIP + lane)


@helper
def transform_by_channel(weight: Weight, points: Points, taps: Floats) -> None:
    """For a block of channels by filters."""
    count, filter_size = weight.size * weight.size, weight.size * weight.size * weight.channels
    step_ahead = LANES if weight.channels_last else LANES * count
    for column in range(0, points.columns, LANES):
        filters = weight.data + (points.first_column + column) * filter_size
        for start in range(0, points.depth, LANES):
            channel = points.first_row + start
            # `taps` becomes [channel][tap][filter].
            for index in range(count):
                if weight.channels_last:
                    source, target, step = filters + (index * weight.channels + channel), taps + index * LANES, count
                else:
                    source, target, step = filters + (channel * count + index * LANES), taps + index * LANES * LANES, 1
                for filter in range(LANES):
                    prefetch(source + (filter * filter_size + step_ahead))
                transpose(LANES, LANES, source, filter_size, target, step * LANES)
            for row in range(LANES):
                place = _place(points, start + row, column)
                filter_to_points(weight.size, taps + row * count * LANES, LANES, place, points.point_stride)


@helper
def _move_taps(weight: Weight, filter: int, channel: int, taps: Floats, to_weight: bool) -> None:
    """Between LANES channels of one filter and [tap][channel]."""
    count = weight.size * weight.size
    start = weight.data + filter * count * weight.channels
    later = start + _FILTERS_AHEAD * count * weight.channels
    for tap in range(count):
        prefetch(later + (tap * weight.channels + channel if weight.channels_last else channel * count + tap * LANES))
    if weight.channels_last:
        for tap in range(count):
            own, other = start + (tap * weight.channels + channel), taps + tap * LANES
            store(own if to_weight else other, load(other if to_weight else own))
    elif to_weight:
        transpose(count, LANES, taps, LANES, start + channel * count, count)
    else:
        transpose(LANES, count, start + channel * count, count, taps, LANES)


@helper
def transform_by_filter(weight: Weight, points: Points, taps: Floats) -> None:
    """For a block of filters by channels."""
    for row in range(points.depth):
        for column in range(0, points.columns, LANES):
            _move_taps(weight, points.first_row + row, points.first_column + column, taps, False)
            filter_to_points(weight.size, taps, LANES, _place(points, row, column), points.point_stride)


@helper
def restore_by_filter(gradient: Weight, points: Points, taps: Floats, add: bool) -> None:
    """The reverse, for the weight's gradient."""
    count = gradient.size * gradient.size
    earlier = taps + count * LANES
    for row in range(points.depth):
        for column in range(0, points.columns, LANES):
            filter, channel = points.first_row + row, points.first_column + column
            filter_from_points(gradient.size, taps, LANES, _place(points, row, column), points.point_stride)
            _drop_noise(taps, count, LANES)
            if add:
                _move_taps(gradient, filter, channel, earlier, False)
                for at in range(0, count * LANES, LANES):
                    store(taps + at, load(taps + at) + load(earlier + at))
            _move_taps(gradient, filter, channel, taps, True)


@helper
def _drop_noise(taps: Floats, count: int, stride: int) -> None:
    """Zero what is only the transforms' rounding error.

    Where a direct sum gives exactly zero, as for a tap that only ever meets padding, the transforms leave a trace.
    Adam divides by the gradient's size, and would turn that trace into a real step.
    """
    largest = splat(0)
    for tap in range(count):
        largest = at_least(largest, magnitude(load(taps + tap * stride)))
    for tap in range(count):
        value = load(taps + tap * stride)
        store(taps + tap * stride, where(magnitude(value) < largest * splat(_ROUNDING), splat(0), value))


@Kernel
def drop_noise(part: int, first: int, last: int, taps: Floats, count: int, stride: int) -> None:
    """For a gradient that is [tap][vector][LANES]."""
    for vector in range(first, last):
        _drop_noise(taps + vector * LANES, count, stride)
