"""The loop, which only schedules: step, log, evaluate, save, stop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from torchcorn.data.batches import Batch, Transform
from torchcorn.data.samples import Samples
from torchcorn.errors import CheckFailed
from torchcorn.evaluation.outputs import model_outputs
from torchcorn.evaluation.scores import brief, score_model
from torchcorn.model.parts import learning_norms
from torchcorn.model.user_module import ModuleSource, evaluating
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import Row
from torchcorn.terminal import progress
from torchcorn.training.assessment import assess
from torchcorn.training.job import Job
from torchcorn.training.log import Listener, Log
from torchcorn.training.recalibration import recalibrate_average
from torchcorn.training.state import TrainState, batches_for
from torchcorn.training.step import seeded, train_step
from torchcorn.training.stop import StopRequest, after_evaluation
from torchcorn.training.team import Team

_REDRAW_SECONDS = 0.2


@dataclass(frozen=True)
class Means:
    """What the caller brings to a run, none of which is stored with it."""

    team: Team
    device: torch.device
    module: ModuleSource | None
    transform: Transform | None
    on_metrics: Listener | None


@dataclass(frozen=True)
class Stage:
    job: Job
    run: Run
    is_fold: bool = False
    out_of_fold: np.ndarray | None = None  # What the folds found, which the final model is stored with.


def run_loop(state: TrainState, stage: Stage, means: Means, begin: Callable[[], Log], stop: StopRequest) -> None:
    """`begin` gives the log. Its first call changes the run folder, and so comes after the first step has worked."""
    plan, last, team = state.info.recipe.train, state.info.recipe.last_step, means.team
    job, run = stage.job, stage.run
    logged, drawn, first = _Stopwatch(state.step), _Stopwatch(state.step), state.step
    state.course = replace(state.course, served_step=state.course.best_step)

    def due(period: int) -> bool:
        return state.step % period == 0 or state.step == last

    def rescue() -> None:
        if state.step > first and team.leads:
            with suppress(Exception):  # It reads the data that has just failed, and the steps must be saved anyway.
                recalibrate_average(state, job.train, means.transform)
            _save(state, stage, begin())

    batches = batches_for(state, job.train, team, means.transform).between(first, last)
    with progress("Training", last, first, show=team.leads) as advance:
        for batch in _rescuing(batches, rescue):
            rate = state.optimizer.param_groups[0]["lr"]
            loss, log = train_step(state, batch, team), begin()
            # The loss is read only when it is shown, because reading makes the CPU wait for a GPU.
            if drawn.seconds() > _REDRAW_SECONDS:
                steps, speed = drawn.lap(state.step)
                advance(steps, f"loss {_finite(loss, state, run):.4g}, {speed * plan.batch_size:,.0f} images/s")
            if due(plan.log_every):
                row = {"step": state.step, "split": "train", "loss": _finite(loss, state, run), "learning_rate": rate}
                log.add(row | {"images_per_second": round(logged.lap(state.step)[1] * plan.batch_size, 1)})
            if validation := due(plan.evaluate_every) and job.validation:
                _finite(loss, state, run)
                recalibrate_average(state, job.train, means.transform)
                log.add(row := scored_row(state, validation, "validation", team))
                if plan.patience:
                    state.course = after_evaluation(state.course, row, state.step % plan.evaluate_every == 0)
            stopping = team.anyone(stop.is_made) or state.course.is_out_of(plan.patience)
            if team.leads and (stopping or due(plan.save_every) or state.course.served_step == state.step):
                _finite(loss, state, run)
                if not validation:
                    recalibrate_average(state, job.train, means.transform)
                _save(state, stage, log)
            if stopping:
                return


def team_outputs(state: TrainState, samples: Samples, team: Team) -> np.ndarray:
    """The predictor's outputs on every sample once, each rank computing its share."""
    with evaluating(state.network), seeded(state):
        own = model_outputs(state.predictor, samples.subset(team.share(len(samples))), state.device)
    return np.concatenate(team.collect(own))


def scored_row(state: TrainState, samples: Samples, split: str, team: Team) -> Row:
    with evaluating(state.network), seeded(state):
        scores = score_model(state.predictor, samples, state.device, team.share, team.collect)
    return {"step": state.step, "split": split, **brief(scores)}


def _rescuing(batches: Iterator[Batch], rescue: Callable[[], None]) -> Iterator[Batch]:
    """When a record or a transform fails, the steps before it are whole, and worth saving."""
    try:
        yield from batches
    except Exception:
        with suppress(Exception):
            rescue()
        raise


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


def _save(state: TrainState, stage: Stage, log: Log) -> None:
    state.info = stage.job.info  # Without what was measured of an earlier step.
    checkpoint = state.checkpoint()
    statistics = [buffer for norm in learning_norms(state.network).values() for buffer in norm.buffers()]
    if not _all_finite([*state.network.parameters(), *statistics, *checkpoint.optimizer.values()]):
        raise _diverged("The weights", state, stage.run)
    if not stage.is_fold and (checkpoint.is_last or state.course.served_step == state.step):
        with evaluating(state.network), seeded(state):
            state.info = assess(stage.job, state.predictor, state.device, stage.out_of_fold)
        checkpoint = state.checkpoint()
    if log.file:
        log.file.sync()
    stage.run.save(checkpoint)


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    real = (tensor.detach() for tensor in tensors if tensor.is_floating_point() and tensor.numel())
    return all(math.isfinite(bound) for tensor in real for bound in torch.aminmax(tensor))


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
