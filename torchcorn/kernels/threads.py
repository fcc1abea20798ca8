"""Run work on torch's own threads.

After each parallel operator, torch's OpenMP threads spin for milliseconds while they wait for the next. A second
pool would have to share the cores with them, so the kernels borrow torch's through its stable C interface.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.py_object)
_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")


def count_parts(items: int) -> int:
    """How many threads share `items` pieces of work."""
    return max(1, min(items, torch.get_num_threads()))


def run_parts(parts: int, work: Callable[[int], None]) -> None:
    """Call `work(part)` for each part, side by side as far as `work` releases the GIL."""
    if parts == 1:
        work(0)
        return
    finished: list[int] = []
    errors: list[BaseException] = []
    _parallel_for()(0, parts, 1, _run_range, (work, finished, errors))
    if errors:
        raise errors[0]
    if len(finished) != parts:
        # Only a signal handler can raise outside the `try` below, and ctypes drops what a callback raises.
        raise KeyboardInterrupt


@_Task
def _run_range(first: int, last: int, job: tuple[Callable[[int], None], list[int], list[BaseException]]) -> None:
    work, finished, errors = job
    try:
        for part in range(first, last):
            work(part)
            finished.append(part)
    except BaseException as error:
        errors.append(error)


@functools.cache
def _parallel_for() -> Callable[..., int]:
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Task, ctypes.py_object]
    return function
