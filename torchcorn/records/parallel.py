"""An ordered map over every core, for work that releases the interpreter lock, such as decoding photos."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16  # each may hold a whole decoded photo
_SLOW_SECONDS = 250e-6
_SLOW_IN_A_ROW = 4


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], chunk: int
) -> Generator[Result, None, None]:
    """Like `map`. It runs at most two chunks a thread ahead of the consumer, so memory stays bounded."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    remaining = iter(items)
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        while part := list(islice(remaining, chunk)):
            pending.append(pool.submit(list, map(function, part)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_sharing_slow_work(
    function: Callable[[Item], Result], items: Iterable[Item], chunk: int
) -> Generator[Result, None, None]:
    """`map_in_order`, from the point where items prove slow. On quick ones, threads would only contend for the lock."""
    remaining = iter(items)
    streak = 0
    for item in remaining:
        start = time.perf_counter()
        result = function(item)
        streak = streak + 1 if time.perf_counter() - start > _SLOW_SECONDS else 0
        yield result
        if streak == _SLOW_IN_A_ROW:
            yield from map_in_order(function, remaining, chunk)
