"""Memory for the kernels' results and scratch space."""

import math

import numpy as np
import torch

_ALIGNMENT = 64


def empty(*shape: int, dtype: type = np.float32) -> torch.Tensor:
    return torch.from_numpy(_array(shape, dtype))


def empty_images(images: int, channels: int, height: int, width: int, dtype: type = np.float32) -> torch.Tensor:
    """An NCHW tensor in channels-last memory. Autograd does not see it as a view, so it may be changed in place."""
    return torch.from_numpy(_array((images, height, width, channels), dtype).transpose(0, 3, 1, 2))


def _array(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return _allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _allocate(size: int) -> np.ndarray:
    # NumPy asks for huge pages and torch does not, which makes the first touch of a large buffer much cheaper.
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
