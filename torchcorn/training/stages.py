"""One model trained in one folder. A run has one such stage, and with cross-validation one more for each fold."""

import dataclasses
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import torch

from torchcorn.data.batches import Batches
from torchcorn.errors import Interrupted
from torchcorn.model.parts import traced_calls
from torchcorn.model.user_module import blank_images
from torchcorn.runs.checkpoint import Checkpoint, write_checkpoint
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import Row
from torchcorn.training.job import Job
from torchcorn.training.log import Listener, Log, open_log
from torchcorn.training.loop import Means, Stage, run_loop, team_outputs
from torchcorn.training.resume import starting_point
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.stop import StopRequest, stop_on_signals

logger = logging.getLogger(__name__)


@contextmanager
def trained(
    starts: list[Checkpoint], stage: Stage, means: Means, on_begin: Callable[[], object] = lambda: None
) -> Iterator[tuple[TrainState, Callable[[], Log]]]:
    """Train to the end, and yield the state and a way to its log. `starts` is emptied, to free the checkpoint."""
    is_finished, first = starts[0].is_last, starts[0].step
    state, stop = restore_state(starts.pop(), means.device, means.module, means.team), StopRequest()
    with ExitStack() as stack:

        @cache
        def begin() -> Log:
            if not means.team.leads:
                return Log(stop)
            on_begin()
            stage.run.rewind(first)
            log = stack.enter_context(open_log(stage.run, first, stop, means.on_metrics))
            if log.events:
                examples = Batches(stage.job.train, state.info, share=slice(16), transform=means.transform)[0].pixels
                log.events.describe(traced_calls(state.network, blank_images(state.info, 1, state.device)), examples)
            return log

        if first and not (is_finished and stage.is_fold):
            logger.info("Resuming %s from step %s.", stage.run.path, f"{first:,}")
        elif not stage.is_fold:
            logger.info("The network has %s weights.", f"{sum(map(torch.numel, state.network.parameters())):,}")
        if not is_finished:
            with stop_on_signals(stop):
                run_loop(state, stage, means, begin, stop)
        if means.team.anyone(stop.is_made):
            where = f" of fold {stage.run.path.name}" if stage.is_fold else ""
            message = f"Stopped at step {state.step:,}{where}, which is saved. The same command resumes."
            raise stop.error or Interrupted(message, stop.signal_number or signal.SIGTERM)
        yield state, begin
        if stop.error:
            raise stop.error


def cross_validate(job: Job, run: Run, means: Means, first: Checkpoint) -> np.ndarray:
    """An output for each training image, from the model that left its fold out. Each model starts from `first`."""
    assert job.fold_of is not None
    outputs = []
    for fold in range(job.folds):
        held, folder = job.fold_of == fold, run.fold(fold + 1)
        part = dataclasses.replace(job, train=job.train.subset(~held), validation=job.train.subset(held), test=None)
        listener = means.on_metrics and partial(_with_fold, means.on_metrics, fold + 1)
        logger.info("Fold %d of %d leaves out %s images.", fold + 1, job.folds, f"{held.sum():,}")
        starts = [means.team.from_leader(partial(_fold_start, folder, first, means))]
        # Kept because the same initial weights may not be there after a restart, as with a module's random ones.
        keep_first = partial(write_checkpoint, run.fold_start_file, first)
        stage, own_means = Stage(part, folder, is_fold=True), dataclasses.replace(means, on_metrics=listener)
        with trained(starts, stage, own_means, keep_first) as (state, _):
            outputs.append(team_outputs(state, job.train.subset(held), means.team))
    logger.info("Training the final model on every sample.")
    return np.concatenate(outputs)[np.argsort(np.argsort(job.fold_of, kind="stable"))]


def _fold_start(run: Run, first: Checkpoint, means: Means) -> Checkpoint:
    saved = run.newest()
    return starting_point(run, saved, first.info, means.module, means.transform is not None) if saved else first


def _with_fold(listener: Listener, fold: int, row: Row) -> None:
    listener(row | {"fold": fold})
