"""`train`: take the run folder, open the data, find the starting point, loop, and score."""

import logging
import os
import re
import shutil
import signal
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from torchcorn.data.batches import Batches
from torchcorn.data.opening import PACKED_NAME_LENGTH, DataSource
from torchcorn.errors import InputError, Interrupted
from torchcorn.evaluation.scores import gives_one_answer
from torchcorn.model.devices import open_device, warn_if_bfloat16_is_slow
from torchcorn.recipe.files import RecipeSource, load_recipe
from torchcorn.recipe.layers import BatchNorm
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import RunInfo
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import Row
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.log import Log, open_log
from torchcorn.training.loop import run_loop, scored_row, team_outputs
from torchcorn.training.resume import saved_checkpoint, starting_point
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.stop import stop_on_signals
from torchcorn.training.team import Team, join_team

logger = logging.getLogger(__name__)

_COLLAPSE_SAMPLES = 128


def train(
    recipe: RecipeSource,
    data: DataSource,
    run: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    on_metrics: Callable[[Row], object] | None = None,
    device: str = "cpu",
) -> dict[str, Any]:
    """Train `recipe` on `data` in the folder `run`. The same call again resumes.

    Returns `run`, `step`, `collapsed`, and the `test` scores or None. `on_metrics` is called with each logged row.
    On Ctrl-C or SIGTERM it saves, then raises `Interrupted`, a KeyboardInterrupt.
    """
    settings, folder, target = load_recipe(recipe, overrides), Run(run), open_device(device)
    if settings.train.precision == "float64" and target.type == "mps":
        raise InputError("MPS has no float64. Use train.precision=float32 or --device cpu.")
    if settings.train.precision == "bfloat16":
        warn_if_bfloat16_is_slow(target)
    with ExitStack() as stack:
        team = stack.enter_context(join_team(target))
        _check_batch_size(settings, team)
        if team.leads:
            stack.enter_context(folder.lock())
        saved = team.from_leader(lambda: saved_checkpoint(folder, settings))
        imported_card = saved.info.card if saved and folder.origin_file.exists() else None
        job = prepare_job(settings, data, folder.packed_folder, imported_card, team)
        state = restore_state(team.from_leader(lambda: starting_point(folder, saved, job.info)), target)
        saved = None  # Frees its tensors.
        log = Log()
        if team.leads:
            folder.set_aside_after(state.step)
            _drop_stale_packs(folder, job.info)
            log = stack.enter_context(open_log(folder, state.step, on_metrics))
            _introduce(state, job, log)
        with stop_on_signals() as stop:
            run_loop(state, job, folder, log, team, stop)
        if state.step < state.info.recipe.last_step or team.anyone(stop.signal_number is not None):
            message = f"Stopped at step {state.step:,}, which is saved. The same command resumes."
            raise Interrupted(message, stop.signal_number or signal.SIGTERM)
        test = scored_row(state, job.test, "test", team) if job.test else None
        if test:
            log.add(test)
        return {"run": str(folder.path), "step": state.step, "collapsed": _collapsed(state, job, team), "test": test}


def _check_batch_size(recipe: Recipe, team: Team) -> None:
    has_batch_norm = recipe.model.has_backbone or any(isinstance(layer, BatchNorm) for layer in recipe.model.layers)
    if recipe.train.batch_size < (least := team.size * (2 if has_batch_norm else 1)):
        raise InputError(
            f"train.batch_size is {recipe.train.batch_size}, but must be at least {least}: "
            "each process needs one image, or two with batch normalisation."
        )


def _drop_stale_packs(run: Run, info: RunInfo) -> None:
    current = info.data.packed if info.data else None
    for folder in run.packed_folder.glob("*") if current else []:
        if folder.name != current and re.fullmatch(f"[0-9a-f]{{{PACKED_NAME_LENGTH}}}", folder.name):
            shutil.rmtree(folder)


def _introduce(state: TrainState, job: Job, log: Log) -> None:
    card, recipe = state.info.card, state.info.recipe
    logger.info(
        "%s training, %s validation and %s test records of %s; %s; %s weights; %s steps.",
        *(f"{len(samples or ()):,}" for samples in (job.train, job.validation, job.test)),
        "x".join(map(str, card.shape)),
        f"{len(card.classes)} classes" if card.classes else "regression",
        f"{sum(map(torch.numel, state.network.parameters())):,}",
        f"{recipe.last_step:,}",
    )
    if log.events:
        log.events.describe(state.network.plan, Batches(job.train, recipe, state.network.plan, slice(16))[0].pixels)


def _collapsed(state: TrainState, job: Job, team: Team) -> bool:
    """Whether the model gives one answer for training records spread over all targets, and say so if it does."""
    samples = job.train.spread(_COLLAPSE_SAMPLES)
    answer = gives_one_answer(state.info.card, team_outputs(state, samples, team))
    if answer is not None and team.leads:
        advice = (
            "The training data holds only one class or value."
            if np.ptp(samples.targets) == 0
            else "Try a lower optimizer.learning_rate, more steps or another recipe."
        )
        logger.warning("The model collapsed: it gives one answer, %s, for every image. %s", answer, advice)
    return answer is not None
