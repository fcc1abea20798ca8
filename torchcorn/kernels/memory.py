"""Memory for the kernels' results and scratch space.

The first touch of fresh memory costs a page fault every 4 KB, up to a sixth of a training step. So blocks come from
NumPy, which asks for huge pages where torch does not, and middling ones are kept for the next step.
"""

import math
import weakref

import numpy as np
import torch

_ALIGNMENT = 64
_KEPT_SIZES = range(1 << 16, 1 << 25)  # bytes
_MOST_IDLE = 1 << 28  # bytes

# Oldest first. Any thread or the garbage collector may add to it, so it is only used through single dict operations.
_idle: dict[int, np.ndarray] = {}


def empty(*shape: int, dtype: type = np.float32) -> torch.Tensor:
    return torch.from_numpy(_array(shape, dtype))


def empty_images(images: int, channels: int, height: int, width: int, dtype: type = np.float32) -> torch.Tensor:
    """An NCHW tensor in channels-last memory. Autograd does not see it as a view, so it may be changed in place."""
    return torch.from_numpy(_array((images, height, width, channels), dtype).transpose(0, 3, 1, 2))


def _array(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return _allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _allocate(size: int) -> np.ndarray:
    if size not in _KEPT_SIZES:
        return _new_block(size)
    block = _take_idle(size)
    # Every view of the loan keeps it alive. Without the memoryview, NumPy would tie them to the block instead.
    loan = np.frombuffer(block.data, np.uint8)
    weakref.finalize(loan, _keep, block).atexit = False
    return loan


def _new_block(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def _take_idle(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if block.size == size and _idle.pop(key, None) is not None:
            return block
    return _new_block(size)


def _keep(block: np.ndarray) -> None:
    _idle[id(block)] = block
    total = 0
    for key, kept in reversed(_idle.copy().items()):
        total += kept.size
        if total > _MOST_IDLE:
            _idle.pop(key, None)
