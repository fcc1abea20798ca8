"""Where each logged row goes: metrics.jsonl, TensorBoard, the caller and the terminal."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from torchcorn.evaluation.scores import headline
from torchcorn.reporting.events import EventWriter, tensorboard_installed
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import MetricsFile, Row, read_metrics
from torchcorn.training.stop import StopRequest

logger = logging.getLogger(__name__)

Listener = Callable[[Row], object]


@dataclass
class Log:
    """With no file, as on every rank but the first, it drops all rows."""

    stop: StopRequest
    file: MetricsFile | None = None
    events: EventWriter | None = None
    listeners: list[Listener] = field(default_factory=list)

    def add(self, row: Row) -> None:
        """A listener that fails is called no more, and stops the run after a save."""
        row = row | {"time": round(time.time(), 3)}
        for listener in self.listeners[:]:
            try:
                listener(dict(row))
            except BaseException as error:
                self.listeners.remove(listener)
                self.stop.error = self.stop.error or error


@contextmanager
def open_log(run: Run, step: int, stop: StopRequest, on_metrics: Listener | None) -> Iterator[Log]:
    """Rewind the log to `step`, since later rows will be logged again. So will the final test score."""
    kept = [row for row in read_metrics(run.metrics_file) if row["step"] <= step and row["split"] != "test"]
    with ExitStack() as stack:
        file = stack.enter_context(closing(MetricsFile(run.metrics_file, kept)))
        log = Log(stop, file, listeners=[file.add, _announce])
        if tensorboard_installed():
            log.events = stack.enter_context(closing(EventWriter(run.tensorboard_folder, kept)))
            log.listeners.append(log.events.add)
        if on_metrics:
            log.listeners.append(on_metrics)
        yield log


def _announce(row: Row) -> None:
    if row["split"] == "validation":
        logger.info("step %d: validation %s", row["step"], headline(row))
    elif row["split"] == "train" and not (sys.stderr and sys.stderr.isatty()):  # A terminal has the progress bar.
        logger.info("step %d: loss %.4g, %.0f images/s", row["step"], row["loss"], row["images_per_second"])
