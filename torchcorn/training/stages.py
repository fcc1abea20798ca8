"""One model trained in one folder. A run has one such stage, and with cross-validation one more for each fold."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from torchcorn.data.batches import Batches
from torchcorn.errors import Interrupted
from torchcorn.model.parts import traced_calls
from torchcorn.model.user_module import blank_images
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run
from torchcorn.training.job import Job
from torchcorn.training.log import Log, open_log
from torchcorn.training.loop import Means, run_loop
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.stop import StopRequest, stop_on_signals

logger = logging.getLogger(__name__)


@contextmanager
def trained(
    starts: list[Checkpoint], job: Job, run: Run, means: Means
) -> Iterator[tuple[TrainState, Callable[[], Log]]]:
    """Train to the end, and yield the state and a way to its log. `starts` is emptied, to free the checkpoint."""
    is_finished, first = starts[0].is_last, starts[0].step
    state, stop = restore_state(starts.pop(), means.device, means.module, means.team), StopRequest()
    with ExitStack() as stack:

        @cache
        def begin() -> Log:
            if not means.team.leads:
                return Log(stop)
            run.rewind(first)
            log = stack.enter_context(open_log(run, first, stop, means.on_metrics))
            if log.events:
                calls = traced_calls(state.network, blank_images(state.info, device=state.device))
                log.events.describe(
                    calls, Batches(job.train, state.info, None, slice(16), "cpu", means.transform)[0].pixels
                )
            return log

        if first:
            logger.info("Resuming %s from step %s.", run.path, f"{first:,}")
        else:
            logger.info("The network has %s weights.", f"{sum(map(torch.numel, state.network.parameters())):,}")
        if not is_finished:
            with stop_on_signals(stop):
                run_loop(state, job, run, means, begin, stop)
        if means.team.anyone(stop.is_made):
            message = f"Stopped at step {state.step:,}, which is saved. The same command resumes."
            raise stop.error or Interrupted(message, stop.signal_number or signal.SIGTERM)
        yield state, begin
        if stop.error:
            raise stop.error
