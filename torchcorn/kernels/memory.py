"""Memory for the kernels' results and scratch space.

The first touch of fresh memory costs a page fault every 4 KB, up to a third of a training step. So tensors are cut from
large regions that come from NumPy, which asks for huge pages where torch does not, and are used again in the next step.
Each takes the first gap that fits, so no more of a region is ever touched than a step needs at once.
"""

import bisect
import collections
import math
import os
import threading
import weakref

import numpy as np
import torch

_LINE = 64  # bytes
_SMALLEST = 1 << 16  # bytes; the C library serves smaller requests well
_REGION = 1 << 28  # bytes, at least
_DTYPES: dict[type, torch.dtype] = {np.float32: torch.float32, np.uint8: torch.uint8}


def empty(*shape: int, dtype: type = np.float32) -> torch.Tensor:
    size = math.prod(shape) * _DTYPES[dtype].itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
    return torch.from_numpy(np.ndarray(shape, dtype, _allocate(size)))


def empty_images(images: int, channels: int, height: int, width: int, dtype: type = np.float32) -> torch.Tensor:
    """An NCHW tensor in channels-last memory. Autograd does not see it as a view, so it may be changed in place."""
    size = images * channels * height * width * _DTYPES[dtype].itemsize
    if size < _SMALLEST:
        shape = images, channels, height, width
        return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu", memory_format=torch.channels_last)
    return torch.from_numpy(np.ndarray((images, height, width, channels), dtype, _allocate(size)).transpose(0, 3, 1, 2))


def total(sums: torch.Tensor) -> torch.Tensor:
    """Add up the threads' sums, which lie along the first axis."""
    return sums[0] if sums.shape[0] == 1 else torch.sum(sums, 0, out=empty(*sums.shape[1:]))


def release() -> None:
    """Give back every region, each as soon as its last tensor has gone."""
    global _arena
    _arena = _Arena()


def keep_for(owner: object) -> None:
    """When this object goes, give back the regions that lie unused; with the last such object, all of them."""
    _owners.add(id(owner))
    weakref.finalize(owner, _part_with, id(owner)).atexit = False


def _part_with(owner: int) -> None:
    _owners.discard(owner)
    if not _owners:
        release()
    elif (arena := _arena).lock.acquire(blocking=False):  # The garbage collector may have interrupted its holder.
        arena.drop_unused()
        arena.lock.release()


def _allocate(size: int) -> np.ndarray:
    """The tests replace this, to put guard pages around each tensor."""
    return _arena.lend(size)


class _Arena:
    def __init__(self) -> None:
        self.regions: dict[int, memoryview] = {}
        self.gaps: list[tuple[int, int, int]] = []  # region, start and end, in order
        self.loans: dict[int, tuple[weakref.ref[np.ndarray], tuple[int, int, int]]] = {}
        # Any thread or the garbage collector may end a loan at any moment, so that only leaves word here.
        self.ended: collections.deque[weakref.ref[np.ndarray]] = collections.deque()
        self.lock = threading.Lock()

    def lend(self, size: int) -> np.ndarray:
        # An odd number of lines keeps tensors of one size from sharing their cache sets.
        length = (-(-size // _LINE) | 1) * _LINE
        with self.lock:
            self._take_back_ended()
            region, start = self._cut(length)
            # Every view of the loan keeps it alive. Without the memoryview, NumPy would tie them to the region instead.
            loan = np.frombuffer(self.regions[region][start : start + size], np.uint8)
            watch = weakref.ref(loan, self.ended.append)
            self.loans[id(watch)] = watch, (region, start, start + length)
        return loan

    def _cut(self, length: int) -> tuple[int, int]:
        for index, (region, start, end) in enumerate(self.gaps):
            if end - start >= length:
                self.gaps[index : index + 1] = [(region, start + length, end)] if end - start > length else []
                return region, start
        self.drop_unused()  # They have proved too small.
        size, region = max(length, _REGION), max(self.regions, default=0) + 1
        block = np.empty(size + _LINE, np.uint8)
        self.regions[region] = block[-block.ctypes.data % _LINE :][:size].data
        self.gaps.append((region, 0, size))
        return self._cut(length)

    def drop_unused(self) -> None:
        self._take_back_ended()
        for gap in [gap for gap in self.gaps if gap[2] - gap[1] == len(self.regions[gap[0]])]:
            self.gaps.remove(gap)
            del self.regions[gap[0]]

    def _take_back_ended(self) -> None:
        while self.ended:
            self._take_back(*self.loans.pop(id(self.ended.pop()))[1])

    def _take_back(self, region: int, start: int, end: int) -> None:
        first = last = bisect.bisect(self.gaps, (region, start, end))
        if last < len(self.gaps) and self.gaps[last][:2] == (region, end):
            end, last = self.gaps[last][2], last + 1
        if first > 0 and self.gaps[first - 1][::2] == (region, start):
            start, first = self.gaps[first - 1][1], first - 1
        self.gaps[first:last] = [(region, start, end)]


_arena = _Arena()
_owners: set[int] = set()
if hasattr(os, "register_at_fork"):  # Another thread may have held the lock.
    os.register_at_fork(after_in_child=release)
