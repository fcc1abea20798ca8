"""Ctrl-C and SIGTERM as a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal_number: int | None = None


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    """Note a signal instead of dying. Only the main thread can receive one."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        request.signal_number = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
