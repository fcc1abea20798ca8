"""The product of a small matrix and a very wide one, which is what both gradients of a skinny dense layer are."""

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.base.jit import Kernel
from torchcorn.kernels.native.base.matmul import ROWS, Matrix, multiply
from torchcorn.kernels.native.base.simd import LANES, STRIP, Floats, load, store
from torchcorn.kernels.native.base.spans import odd_lines
from torchcorn.kernels.threads import count_parts

_PANEL = 512  # columns


def wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, where `right` is contiguous and its columns are a multiple of STRIP."""
    (rows, depth), columns = left.shape, right.shape[1]
    strips = columns // STRIP
    parts, strip_size = count_parts(strips), odd_lines(depth * STRIP)
    scratch, product = memory.empty(parts, _PANEL // STRIP, strip_size), memory.empty(rows, columns)
    _multiply_panels(parts, strips, rows, depth, columns, left.contiguous(), right, product, scratch, strip_size)
    return product


@Kernel
def _multiply_panels(
    part: int,
    first: int,
    last: int,
    rows: int,
    depth: int,
    columns: int,
    left: Floats,
    right: Floats,
    product: Floats,
    scratch: Floats,
    strip_size: int,
) -> None:
    # Rows this long tend to share their cache sets, so each panel of columns is first copied into strips.
    panel = Matrix(scratch + part * (_PANEL // STRIP) * strip_size, STRIP, strip_size)
    for start in range(first * STRIP, last * STRIP, _PANEL):
        width = min(_PANEL, last * STRIP - start)
        for row in range(depth):
            for strip in range(width // STRIP):
                source = right + (row * columns + start + strip * STRIP)
                for lane in range(0, STRIP, LANES):
                    store(panel.data + (strip * strip_size + row * STRIP + lane), load(source + lane))
        for row in range(0, rows, ROWS):
            band = Matrix(left + row * depth, depth, 1)
            target = Matrix(product + (row * columns + start), columns, STRIP)
            multiply(min(ROWS, rows - row), depth, width, band, panel, target, False)
