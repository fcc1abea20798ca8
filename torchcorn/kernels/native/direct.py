"""Convolution of any size and stride, as plain matrix products.

The windows of a chunk of output pixels are gathered into rows of `depth = size_y * size_x * channels` floats. With a
1x1 filter of stride 1, the image is that matrix already.

    forward            output  = windows  @ weight'       pixels x depth x filters
    input gradient     windows = output   @ weight        pixels x filters x depth, then added to the image
    weight gradient    weight += output'  @ windows       filters x pixels x depth
"""

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import channels_first, channels_last
from torchcorn.kernels.native.base.jit import Kernel, helper
from torchcorn.kernels.native.base.matmul import ROWS, Matrix, multiply
from torchcorn.kernels.native.base.simd import LANES, STRIP, Floats, is_given, load_some, prefetch, store_some
from torchcorn.kernels.native.base.spans import AHEAD, copy, fill, odd_lines, transpose
from torchcorn.kernels.native.finishing import Finish, finish_pixels, has_work
from torchcorn.kernels.native.sliding import ConvShape, window_at
from torchcorn.kernels.threads import count_parts

_CHUNK_FLOATS = 1 << 16  # of windows and outputs, which stay in the second cache
_FORWARD_PIXELS = 48, 192  # in a chunk, at least and at most
_BACKWARD_PIXELS = 96, 192
_BAND = 96  # filters
_BAND_STRIDE = odd_lines(_BAND)


def forward(shape: ConvShape, images: torch.Tensor, weight: torch.Tensor, finish: Finish, output: torch.Tensor) -> None:
    pixels, depth = shape.images * shape.rows * shape.columns, _depth(shape)
    parts, chunk, stride = count_parts(pixels // ROWS), _chunk(shape, _FORWARD_PIXELS), odd_lines(depth)
    windows = None if _is_pointwise(shape) else memory.empty(parts, chunk, stride)
    strips = _strips(channels_last(weight), shape.filters, depth, transposed=True)
    _forward(parts, pixels, shape, chunk, windows, stride, images, strips, finish, output)


def backward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    gradient: torch.Tensor,
    for_images: bool,
    for_weight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    pixels, depth, is_pointwise = shape.images * shape.rows * shape.columns, _depth(shape), _is_pointwise(shape)
    # Windows overlap, so a thread takes whole images. Without windows, it takes any pixels.
    items = pixels if is_pointwise else shape.images
    parts, chunk, stride = count_parts(items), _chunk(shape, _BACKWARD_PIXELS), odd_lines(depth)
    windows, bands = memory.empty(parts, chunk, stride), memory.empty(parts, chunk, _BAND_STRIDE)
    strips = _strips(channels_last(weight), shape.filters, depth, transposed=False) if for_images else None
    image_gradient = memory.empty_images(*images.shape) if for_images else None
    sums = memory.empty(parts, shape.filters, shape.size_y, shape.size_x, shape.channels) if for_weight else None
    operands = images, strips, gradient, image_gradient, sums
    _backward(parts, items, shape, is_pointwise, pixels // items, chunk, windows, stride, bands, *operands)
    if sums is None:
        return image_gradient, None
    total = memory.total(sums).permute(0, 3, 1, 2)
    return image_gradient, channels_first(total) if weight.is_contiguous() else total


def _depth(shape: ConvShape) -> int:
    return shape.size_y * shape.size_x * shape.channels


def _is_pointwise(shape: ConvShape) -> bool:
    return shape.size_y == shape.size_x == shape.stride_y == shape.stride_x == 1


def _chunk(shape: ConvShape, bounds: tuple[int, int]) -> int:
    return min(max(_CHUNK_FLOATS // (_depth(shape) + shape.filters) // ROWS * ROWS, bounds[0]), bounds[1])


def _strips(weight: torch.Tensor, filters: int, depth: int, transposed: bool) -> torch.Tensor:
    """The [filters][depth] matrix, or its transpose, as [strip][row][STRIP]."""
    rows, columns = (depth, filters) if transposed else (filters, depth)
    count = -(-columns // STRIP)
    strips = memory.empty(count, rows, STRIP)
    _make_strips(count_parts(min(count, rows * columns >> 15)), count, rows, columns, transposed, weight, strips)
    return strips


@Kernel
def _make_strips(
    part: int, first: int, last: int, rows: int, columns: int, transposed: bool, weight: Floats, strips: Floats
) -> None:
    if transposed:
        for column in range(first * STRIP, last * STRIP, STRIP):
            transpose(min(STRIP, columns - column), rows, weight + column * rows, rows, strips + column * rows, STRIP)
        return
    for row in range(rows):
        for column in range(first * STRIP, last * STRIP, STRIP):
            copy(
                weight + (row * columns + column), strips + (column * rows + row * STRIP), min(STRIP, columns - column)
            )


@helper
def _move_windows(
    shape: ConvShape, images: Floats, start: int, count: int, windows: Floats, stride: int, scatter: bool
) -> None:
    """Copy the windows of some output pixels into rows; or with `scatter`, add the rows to the image."""
    channels, run, step = shape.channels, shape.size_x * shape.channels, shape.stride_x * shape.channels
    ahead = max(AHEAD, shape.stride_y * shape.width * channels)
    whole_until = (shape.left + shape.width - shape.size_x) // shape.stride_x + 1
    index = 0
    while index < count:
        out_row, out_column = divmod(start + index, shape.columns)
        image, out_row = divmod(out_row, shape.rows)
        y, first_row, last_row = window_at(out_row, shape.stride_y, shape.top, shape.size_y, shape.height)
        x, first_column, last_column = window_at(out_column, shape.stride_x, shape.left, shape.size_x, shape.width)
        length = (last_column - first_column) * channels
        # Neighbours that the margins cut alike go together.
        alike = min(whole_until - out_column, count - index) if length == run else 1
        if not scatter and (length < run or last_row - first_row < shape.size_y):
            fill(windows + index * stride, alike * stride, 0.0)
        for row in range(first_row, last_row):
            pixels = images + ((image * shape.height + y + row) * shape.width + x + first_column) * channels
            places = windows + (index * stride + row * run + first_column * channels)
            for at in range(0, length, LANES):
                pixel, place = pixels + at, places + at
                for _ in range(alike):
                    prefetch(pixel + ahead)
                    value = load_some(pixel, length - at)
                    if scatter:
                        store_some(pixel, value + load_some(place, length - at), length - at)
                    else:
                        store_some(place, value, length - at)
                    pixel, place = pixel + step, place + stride
        index += alike


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    chunk: int,
    all_windows: Floats,
    stride: int,
    images: Floats,
    strips: Floats,
    finish: Finish,
    output: Floats,
) -> None:
    depth, filters = shape.size_y * shape.size_x * shape.channels, shape.filters
    for start in range(first, last, chunk):
        count, windows = min(chunk, last - start), Matrix(images + start * depth, depth, 1)
        if is_given(all_windows):
            windows = Matrix(all_windows + part * chunk * stride, stride, 1)
            _move_windows(shape, images, start, count, windows.data, stride, False)
        product = Matrix(output + start * filters, filters, STRIP)
        multiply(count, depth, filters, windows, Matrix(strips, STRIP, depth * STRIP), product, False)
        if has_work(finish):
            finish_pixels(finish, output, output, filters, (start, start + count), (0, filters))


@Kernel
def _backward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    is_pointwise: bool,
    item_pixels: int,
    chunk: int,
    all_windows: Floats,
    stride: int,
    all_bands: Floats,
    images: Floats,
    strips: Floats,
    gradient: Floats,
    image_gradient: Floats,
    all_sums: Floats,
) -> None:
    depth, filters = shape.size_y * shape.size_x * shape.channels, shape.filters
    own, image_size, cleared = all_windows + part * chunk * stride, shape.height * shape.width * shape.channels, first
    band = all_bands + part * chunk * _BAND_STRIDE
    for start in range(first * item_pixels, last * item_pixels, chunk):
        count, outputs = min(chunk, last * item_pixels - start), gradient + start * filters
        if is_given(image_gradient):
            weight = Matrix(strips, STRIP, filters * STRIP)
            product = (
                Matrix(image_gradient + start * depth, depth, STRIP) if is_pointwise else Matrix(own, stride, STRIP)
            )
            multiply(count, filters, depth, Matrix(outputs, filters, 1), weight, product, False)
            if not is_pointwise:
                while cleared * item_pixels < start + count:
                    fill(image_gradient + cleared * image_size, image_size, 0.0)
                    cleared += 1
                _move_windows(shape, image_gradient, start, count, own, stride, True)
        if is_given(all_sums):
            if is_pointwise:
                for index in range(count):
                    copy(images + (start + index) * depth, own + index * stride, depth)
            else:
                _move_windows(shape, images, start, count, own, stride, False)
            # Columns of a wide gradient tend to share their cache sets, so a band of them is copied at a time.
            for filter in range(0, filters, _BAND):
                width = min(_BAND, filters - filter)
                for index in range(count):
                    copy(outputs + (index * filters + filter), band + index * _BAND_STRIDE, width)
                sums, is_later = (
                    Matrix(all_sums + (part * filters + filter) * depth, depth, STRIP),
                    start > first * item_pixels,
                )
                multiply(width, count, depth, Matrix(band, 1, _BAND_STRIDE), Matrix(own, stride, STRIP), sums, is_later)
