"""The loop, which only schedules: step, log, evaluate, save, stop."""

import math
import time
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchcorn.data.batches import Batches
from torchcorn.data.samples import Samples
from torchcorn.errors import CheckFailed
from torchcorn.evaluation.outputs import model_outputs
from torchcorn.evaluation.scores import brief, score
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import Row
from torchcorn.terminal import progress
from torchcorn.training.job import Job
from torchcorn.training.log import Log
from torchcorn.training.recalibration import recalibrate_average
from torchcorn.training.state import TrainState
from torchcorn.training.step import train_step
from torchcorn.training.stop import StopRequest
from torchcorn.training.team import Team

_REDRAW_SECONDS = 0.2


def run_loop(state: TrainState, job: Job, run: Run, log: Log, team: Team, stop: StopRequest) -> None:
    plan, last = state.info.recipe.train, state.info.recipe.last_step
    batches = Batches(job.train, state.info.recipe, state.network.plan, team.share(plan.batch_size), state.device)
    logged, drawn = _Stopwatch(state.step), _Stopwatch(state.step)

    def due(period: int) -> bool:
        return state.step % period == 0 or state.step == last

    with progress("Training", last, state.step, show=team.leads) as advance:
        for batch in batches.between(state.step, last):
            rate = state.optimizer.param_groups[0]["lr"]
            loss = train_step(state, batch, team)
            # The loss is read only when it is shown, because reading makes the CPU wait for a GPU.
            if drawn.seconds() > _REDRAW_SECONDS:
                steps, speed = drawn.lap(state.step)
                advance(steps, f"loss {_finite(loss, state, run):.4g}, {speed * plan.batch_size:,.0f} images/s")
            if due(plan.log_every):
                row = {"step": state.step, "split": "train", "loss": _finite(loss, state, run), "learning_rate": rate}
                log.add(row | {"images_per_second": round(logged.lap(state.step)[1] * plan.batch_size, 1)})
            stopping = team.anyone(stop.signal_number is not None)
            saving, validation = stopping or due(plan.save_every), due(plan.evaluate_every) and job.validation
            if saving or validation:
                recalibrate_average(state, job.train)
            if validation:
                log.add(scored_row(state, validation, "validation", team))
            if saving and team.leads:
                _save(state, loss, run, log)
            if stopping:
                return


def team_outputs(state: TrainState, samples: Samples, team: Team) -> np.ndarray:
    """The predictor's outputs on every sample once, each rank computing its share."""
    was_training = state.network.training
    own = model_outputs(state.predictor.eval(), samples.subset(team.share(len(samples))), state.device)
    state.network.train(was_training)
    return np.concatenate(team.collect(own))


def scored_row(state: TrainState, samples: Samples, split: str, team: Team) -> Row:
    scores = score(state.info.card, team_outputs(state, samples, team), samples.targets)
    return {"step": state.step, "split": split, **brief(scores)}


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


def _save(state: TrainState, loss: Tensor, run: Run, log: Log) -> None:
    _finite(loss, state, run)
    checkpoint = state.checkpoint()
    if not _all_finite([*checkpoint.weights.values(), *checkpoint.optimizer.values()]):
        raise _diverged("The weights", state, run)
    if log.file:
        log.file.sync()
    run.save(checkpoint)


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(math.isfinite(bound) for tensor in tensors for bound in torch.aminmax(tensor))


def _finite(loss: Tensor, state: TrainState, run: Run) -> float:
    if not math.isfinite(value := loss.item()):
        raise _diverged("The loss", state, run)
    return value


def _diverged(what: str, state: TrainState, run: Run) -> CheckFailed:
    saved = list(run.checkpoints())
    kept = f"The last good checkpoint, of step {saved[-1]:,}, is kept." if saved else "Nothing was saved yet."
    return CheckFailed(
        f"{what} turned NaN or infinite by step {state.step:,}. {kept} Try a lower optimizer.learning_rate."
    )
