"""A window's way over a batch of NHWC images, as convolutions and pools see it."""

from typing import NamedTuple

from torchcorn.kernels.native.base.jit import inlined


class ConvShape(NamedTuple):
    images: int
    height: int
    width: int
    channels: int
    filters: int
    size_y: int  # of the window
    size_x: int
    stride_y: int
    stride_x: int
    top: int  # margins, each less than the window's size
    left: int
    rows: int  # of the output
    columns: int


@inlined
def window_at(index: int, stride: int, margin: int, size: int, length: int) -> tuple[int, int, int]:
    """Along one axis: where a window starts, and the range of its places that lie in the image."""
    start = index * stride - margin
    return start, max(0, -start), min(size, length - start)
