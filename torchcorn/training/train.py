"""`train`: take the run folder, open the data, find the starting point, loop, and score."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from torchcorn.data.batches import Transform
from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.evaluation.scores import gives_one_answer
from torchcorn.model.devices import full_float32, open_device, warn_if_bfloat16_is_slow
from torchcorn.model.footprint import refuse_if_too_large
from torchcorn.model.parts import learning_norms, start_training
from torchcorn.model.user_module import ModuleSource, make_network
from torchcorn.recipe.files import RecipeSource
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.log import Listener
from torchcorn.training.loop import Means, scored_row, team_outputs
from torchcorn.training.resume import fresh_start, recipe_for, resumed_start, saved_checkpoint
from torchcorn.training.stages import trained
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.team import Team, join_team

logger = logging.getLogger(__name__)

_COLLAPSE_SAMPLES = 128


def train(
    recipe: RecipeSource,
    data: DataSource,
    run: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    on_metrics: Listener | None = None,
    device: str = "cpu",
    *,
    module: ModuleSource | None = None,
    transform: Transform | None = None,
) -> dict[str, Any]:
    """Train `recipe` on `data` in the folder `run`. The same call again resumes.

    `module` takes the place of the recipe's layers; a copy of it is trained, which `load(run, module=...)` gives.
    `transform` is called on each training image, uint8 CHW, and `on_metrics` with each logged row.
    Returns `run`, `step`, `best_step`, `collapsed`, and the `test` scores or None.
    On Ctrl-C or SIGTERM it saves, then raises `Interrupted`, a KeyboardInterrupt.
    """
    folder, target, overrides = Run(run), open_device(device), list(overrides)
    with ExitStack() as stack:
        stack.enter_context(full_float32(target))
        team = stack.enter_context(join_team(target))
        means = Means(team, target, module, transform, on_metrics)
        team.from_leader(lambda: stack.enter_context(folder.lock()))
        saved = team.from_leader(lambda: saved_checkpoint(folder))
        settings = recipe_for(folder, saved.info if saved else None, recipe, overrides, module is not None)
        imported_card = saved.info.card if saved and folder.origin_file.exists() else None
        job = prepare_job(settings, data, folder.packed_folder, imported_card, team)
        _refuse_what_cannot_train(job, means)
        starts = [team.from_leader(partial(_starting_point, folder, saved, job, means))]
        del saved  # Or its tensors would be held to the end.
        _introduce(job)
        with trained(starts, job, folder, means) as (state, begin):
            reached = state.step
            if state.course.served_step not in (None, reached):
                state = restore_state(team.from_leader(lambda: open_checkpoint(folder.path)), target, module)
                logger.info("The validation score was best at step %s, so the run gives that model.", f"{state.step:,}")
            if test := job.test and scored_row(state, job.test, "test", team):
                begin().add(test)
            best, collapsed = state.step if settings.train.patience else None, _collapsed(state, job, team)
        return {"run": str(folder.path), "step": reached, "best_step": best, "collapsed": collapsed, "test": test}


def _starting_point(run: Run, saved: Checkpoint | None, job: Job, means: Means) -> Checkpoint:
    given = (job.info, means.module, means.transform is not None)
    return resumed_start(run, saved, *given) if saved else fresh_start(*given)


def _refuse_what_cannot_train(job: Job, means: Means) -> None:
    recipe, team = job.info.recipe, means.team
    if recipe.train.precision == "float64" and means.device.type == "mps":
        raise InputError("MPS has no float64. Use train.precision=float32 or --device cpu.")
    if recipe.train.precision == "bfloat16":
        warn_if_bfloat16_is_slow(means.device)
    if job.info.card.value_count > 1:
        raise InputError(f"This model gives {job.info.card.value_count} values for an image, and training takes one.")
    if recipe.train.patience and not job.validation:
        raise InputError(
            "train.patience needs a validation split, and this run has none. Hold one out with "
            "--set data.validation=0.2; the test split never chooses a model."
        )
    network = make_network(job.info, means.module, fresh=False)
    start_training(network, recipe.model.freeze)
    if recipe.train.batch_size < (least := team.size * (2 if learning_norms(network) else 1)):
        raise InputError(
            f"train.batch_size is {recipe.train.batch_size}, but must be at least {least}: "
            "each process needs one image, or two with batch normalisation."
        )
    refuse_if_too_large(network, job.info, -(-recipe.train.batch_size // team.size), means.device)


def _introduce(job: Job) -> None:
    card = job.info.card
    logger.info(
        "%s training, %s validation and %s test records of %s; %s; %s steps.",
        *(f"{len(samples or ()):,}" for samples in (job.train, job.validation, job.test)),
        "x".join(map(str, card.shape)),
        f"{len(card.classes)} classes" if card.classes else "regression",
        f"{job.info.recipe.last_step:,}",
    )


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
