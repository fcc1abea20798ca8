"""Run the reference checks with every kernel buffer against an unreadable page: `python -m ... [BLOCKING]`."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np
import torch

from tests.kernels.references import CHECKS, run_check
from torchcorn.kernels import memory
from torchcorn.kernels.native.base import target

PAGE = mmap.PAGESIZE


def guarded(size, at_end):
    """Bytes that read as NaN until they are written, with a fault waiting straight before or after them."""
    pages = -(-size // PAGE) + 2
    block = np.frombuffer(mmap.mmap(-1, pages * PAGE), np.uint8)
    block[:] = 255
    for page in (0, pages - 1):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + page * PAGE), PAGE, 0) == 0
    start = (pages - 1) * PAGE - size if at_end else PAGE
    return block[start : start + size]


if __name__ == "__main__":
    if sys.argv[1:]:
        target.BLOCKING = getattr(target, sys.argv[1])
    memory._SMALLEST = 1
    for seed in range(24):
        mock.patch.object(memory, "_allocate", lambda size, at_end=seed % 3 > 0: guarded(size, at_end)).start()
        torch.set_num_threads(1 + (seed % 4 == 0))
        for name in CHECKS:
            if name != "wide" or seed < 5:
                run_check(name, seed)
    from torchcorn.kernels.native.base import simd

    print(simd.LANES, simd.STRIP)
