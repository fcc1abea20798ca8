"""Timing on a noisy machine: each contender stays alive in its own process, and they take turns."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

# A picklable function (use functools.partial) that sets up, then returns the function to time.
Contender = Callable[[], Callable[[], object]]

# Thread pools spin for a moment after their work, which would be billed to the next contender.
SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def speed_against(self, peer: "Timing") -> float:
        """The median of the pairwise ratios; above 1 means faster than the peer."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, peer.seconds, strict=True))


def _serve(contender: Contender, connection) -> None:
    work = contender()
    work()
    connection.send(None)
    while connection.recv():
        start = time.perf_counter()
        work()
        connection.send(time.perf_counter() - start)


def _turn(process: psutil.Process, connection) -> tuple[float, int]:
    """Wait for the contender's answer, sampling its resident memory meanwhile."""
    peak = 0
    while not connection.poll(0.01):
        peak = max(peak, process.memory_info().rss)
    time.sleep(SETTLE_SECONDS)
    return connection.recv(), max(peak, process.memory_info().rss)


def race(contenders: dict[str, Contender], rounds: int = 7) -> dict[str, Timing]:
    """Call each contender once to warm it up, then `rounds` times in alternation."""
    context = multiprocessing.get_context("spawn")
    lanes, peaks = {}, {}
    seconds = {name: [] for name in contenders}
    try:
        for name, contender in contenders.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(contender, theirs))
            process.start()
            theirs.close()
            lanes[name] = process, ours
            _, peaks[name] = _turn(psutil.Process(process.pid), ours)
        for _ in range(rounds):
            for name, (process, connection) in lanes.items():
                connection.send(True)
                elapsed, peak = _turn(psutil.Process(process.pid), connection)
                seconds[name].append(elapsed)
                peaks[name] = max(peaks[name], peak)
    finally:
        for process, _ in lanes.values():
            process.terminate()
    return {name: Timing(seconds[name], peaks[name]) for name in contenders}


def show(title: str, timings: dict[str, Timing], items: int = 1, unit: str = "calls") -> None:
    """Print each contender's rate, and how much faster the first contender is than it."""
    first_name, first = next(iter(timings.items()))
    print(title)
    for name, timing in timings.items():
        ratio = "" if timing is first else f"  {first_name} is {first.speed_against(timing):.2f}x"
        rate = f"{items / timing.median:12,.1f} {unit}/s"
        print(f"  {name:<24}{timing.median * 1e3:10.1f} ms{rate}{timing.peak_bytes / 1e6:8,.0f} MB{ratio}", flush=True)
