"""Where each logged row goes: metrics.jsonl, TensorBoard, the caller and the terminal."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from torch import Tensor

from torchcorn.data.batches import Batches
from torchcorn.errors import CheckFailed
from torchcorn.evaluation.scores import headline
from torchcorn.model.parts import traced_calls
from torchcorn.model.user_module import blank_images
from torchcorn.reporting.events import EventWriter, tensorboard_installed
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import MetricsFile, Row, read_metrics
from torchcorn.terminal import progress
from torchcorn.training.stage import Listener, Stage
from torchcorn.training.state import TrainState

logger = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.2


class Log(ExitStack):
    """Only the leader's writes. It opens at its first use, so a start whose first step fails changes nothing."""

    def __init__(self, state: TrainState, stage: Stage) -> None:
        super().__init__()
        self.failure: BaseException | None = None  # Of a listener, to raise once the run is saved.
        self._state, self._stage, self._first = state, stage, state.step
        self._file: MetricsFile | None = None
        self._listeners: list[Listener] = []
        self._advance: Callable[[int, str], None] = lambda _steps, _status: None
        self._logged, self._drawn = _Stopwatch(state.step), _Stopwatch(state.step)

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        last = self._state.info.recipe.last_step
        with progress("Training", last, self._first, show=self._stage.team.leads) as self._advance:
            yield

    def add_step(self, loss: Tensor, rate: float, as_row: bool) -> None:
        """The loss is read only when it is shown, because reading makes the CPU wait for a GPU."""
        self._open()
        step, batch_size = self._state.step, self._state.info.recipe.train.batch_size
        redraws = self._drawn.seconds() > _REDRAW_SECONDS
        if not (redraws or as_row):
            return
        if not math.isfinite(value := loss.item()):
            raise diverged("The loss", step, self._stage.run)
        if redraws:
            steps, speed = self._drawn.lap(step)
            self._advance(steps, f"loss {value:.4g}, {speed * batch_size:,.0f} images/s")
        if as_row:
            speed = round(self._logged.lap(step)[1] * batch_size, 1)
            self.add({"step": step, "split": "train", "loss": value, "learning_rate": rate, "images_per_second": speed})

    def add(self, row: Row) -> None:
        """A listener that fails is called no more."""
        self._open()
        row = row | {"time": round(time.time(), 3)}
        for listener in self._listeners[:]:
            try:
                listener(dict(row))
            except BaseException as error:
                self._listeners.remove(listener)
                self.failure = self.failure or error

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def _open(self) -> None:
        """Rewind the folder to the first step, since later rows will be logged again. So will the final test score."""
        state, stage, run = self._state, self._stage, self._stage.run
        if self._file or not stage.team.leads:
            return
        if stage.on_begin:
            stage.on_begin()
        run.rewind(self._first)
        kept = [row for row in read_metrics(run.metrics_file) if row["step"] <= self._first and row["split"] != "test"]
        self._file = self.enter_context(closing(MetricsFile(run.metrics_file, kept)))
        self._listeners = [self._file.add, _announce]
        if tensorboard_installed():
            events = self.enter_context(closing(EventWriter(run.tensorboard_folder, kept)))
            examples = Batches(stage.job.train, state.info, share=slice(16), transform=stage.transform)[0].pixels
            events.describe(traced_calls(state.network, blank_images(state.info, 1, state.device)), examples)
            self._listeners.append(events.add)
        if on_metrics := stage.on_metrics:
            self._listeners.append(lambda row: on_metrics(row | {"fold": stage.fold} if stage.fold else row))


def diverged(what: str, step: int, run: Run) -> CheckFailed:
    saved = list(run.checkpoints())
    kept = f"The last good checkpoint, of step {saved[-1]:,}, is kept." if saved else "Nothing was saved yet."
    return CheckFailed(f"{what} turned NaN or infinite by step {step:,}. {kept} Try a lower optimizer.learning_rate.")


def _announce(row: Row) -> None:
    if row["split"] == "validation":
        logger.info("step %d: validation %s", row["step"], headline(row))
    elif row["split"] == "train" and not (sys.stderr and sys.stderr.isatty()):  # A terminal has the progress bar.
        logger.info("step %d: loss %.4g, %.0f images/s", row["step"], row["loss"], row["images_per_second"])


class _Stopwatch:
    def __init__(self, step: int) -> None:
        self._step, self._start = step, time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def lap(self, step: int) -> tuple[int, float]:
        """Steps since the last lap, and steps a second."""
        steps, seconds = step - self._step, self.seconds()
        self._step, self._start = step, time.perf_counter()
        return steps, steps / max(seconds, 1e-9)
