"""The loop, which only schedules: step, log, evaluate, save, stop."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from msgspec.structs import replace

from torchcorn.data.batches import Batch
from torchcorn.errors import Interrupted
from torchcorn.model.parts import learning_norms
from torchcorn.training.assessment import assess, scored_row
from torchcorn.training.log import Log, diverged
from torchcorn.training.recalibration import recalibrate_average
from torchcorn.training.stage import Stage
from torchcorn.training.state import TrainState, batches_for
from torchcorn.training.step import train_step

logger = logging.getLogger(__name__)


def run_loop(state: TrainState, stage: Stage, log: Log) -> None:
    """Train to the end. After a signal, or a failure of the log, it saves and then raises."""
    if state.step:
        logger.info("Resuming %s from step %s.", stage.run.path, f"{state.step:,}")
    if state.is_last:
        return
    plan, last, team = state.info.recipe.train, state.info.recipe.last_step, stage.team
    state.course = replace(state.course, served_step=state.course.best_step)

    def due(period: int) -> bool:
        return state.step % period == 0 or state.step == last

    with _noted_signals() as signals, log.showing_progress():
        for batch in _batches(state, stage, log):
            rate = state.optimizer.param_groups[0]["lr"]
            log.add_step(train_step(state, batch, team), rate, as_row=due(plan.log_every))
            if due(plan.evaluate_every):
                _validate(state, stage, log)
            stopping = team.anyone(bool(signals or log.failure)) or state.is_last
            if due(plan.save_every) or stopping or state.is_best:
                _settle(state, stage)
                _save(state, stage, log)
            if stopping:
                break

    if team.anyone(bool(signals or log.failure)):
        where = f" of fold {stage.fold}" if stage.fold else ""
        message = f"Stopped at step {state.step:,}{where}, which is saved. The same command resumes."
        raise log.failure or Interrupted(message, signals[-1] if signals else signal.SIGTERM)


def _batches(state: TrainState, stage: Stage, log: Log) -> Iterator[Batch]:
    """When a record or a transform fails, the steps before it are whole, and worth saving."""
    first, last = state.step, state.info.recipe.last_step
    try:
        yield from batches_for(state, stage.job.train, stage.team, stage.transform).between(first, last)
    except Exception:
        if state.step > first:
            with suppress(Exception):  # It reads the data that has just failed.
                _settle(state, stage)
            with suppress(Exception):
                _save(state, stage, log)
        raise


def _settle(state: TrainState, stage: Stage) -> None:
    """Make this step's predictor ready, once. Every rank does, since each scores a share of the images with it."""
    if state.settled_step != state.step:
        recalibrate_average(state, stage.job.train, stage.transform)
        state.settled_step = state.step


def _validate(state: TrainState, stage: Stage, log: Log) -> None:
    if stage.job.validation is None:
        return
    _require_finite(state, stage)
    _settle(state, stage)
    log.add(row := scored_row(state, stage.job.validation, "validation", stage.team))
    if (plan := state.info.recipe.train).patience:
        state.course = state.course.after_evaluation(row, is_regular=state.step % plan.evaluate_every == 0)


def _save(state: TrainState, stage: Stage, log: Log) -> None:
    _require_finite(state, stage)
    if stage.team.leads:
        is_served = stage.fold is None and (state.is_last or state.is_best)
        state.info = assess(state, stage.job, stage.out_of_fold) if is_served else stage.job.info
        log.sync()
        stage.run.save(state.checkpoint())


def _require_finite(state: TrainState, stage: Stage) -> None:
    statistics = [buffer for norm in learning_norms(state.network).values() for buffer in norm.buffers()]
    for tensor in (*state.network.parameters(), *statistics, *state.slots().values()):
        is_real = tensor.is_floating_point() and tensor.numel()
        if is_real and not all(map(math.isfinite, torch.aminmax(tensor.detach()))):
            raise diverged("The weights", state.step, stage.run)


@contextmanager
def _noted_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM or a closed terminal instead of dying. Only the main thread can receive a signal."""
    noted: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, lambda number, _frame: noted.append(number)) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
