"""Run compiled code on torch's own threads.

After each parallel operator, torch's OpenMP threads spin for milliseconds while they wait for the next. A second
pool would have to share the cores with them, so the kernels borrow torch's through its stable C interface.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")


def count_parts(items: int) -> int:
    """How many threads share `items` pieces of work."""
    return max(1, min(items, torch.get_num_threads()))


def run_parts(parts: int, function: int, job: bytes) -> None:
    """Have threads call the C function at this address, `void (int64 first_part, int64 last_part, void *job)`."""
    _parallel_for()(0, parts, 1, function, job)


@functools.cache
def _parallel_for() -> Callable[..., int]:
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
    return function
