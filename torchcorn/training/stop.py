"""When a run stops early: on a signal, on a failure outside the step, or once the validation score stops improving."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from torchcorn.runs.checkpoint import Course
from torchcorn.runs.metrics import Row


@dataclass
class StopRequest:
    signal_number: int | None = None
    error: BaseException | None = None  # To raise once the run is saved.

    @property
    def is_made(self) -> bool:
        return self.signal_number is not None or self.error is not None


@contextmanager
def stop_on_signals(request: StopRequest) -> Iterator[None]:
    """Note Ctrl-C, SIGTERM or a closed terminal instead of dying. Only the main thread can receive a signal."""

    def note(number: int, _frame: object) -> None:
        request.signal_number = number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def after_evaluation(course: Course, row: Row, is_regular: bool) -> Course:
    """The best step has the highest accuracy or the lowest MAE, and among equals the lowest loss or RMSE.

    An evaluation that happens only because the run ends there may be served, but leaves no other trace. So a run whose
    steps are raised goes on as one that was never stopped.
    """
    errors = (-row["accuracy"], row["loss"]) if "accuracy" in row else (row["mae"], row["rmse"])
    if course.best_errors is None or errors < course.best_errors:
        if not is_regular:
            return replace(course, served_step=row["step"])
        improves = course.best_errors is None or errors[0] < course.best_errors[0]
        waited = 0 if improves else course.waited + 1
        return replace(course, best_step=row["step"], best_errors=errors, waited=waited, served_step=row["step"])
    return replace(course, waited=course.waited + is_regular)
