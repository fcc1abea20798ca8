"""`train`: take the run folder, open the data, find the starting point, loop, and score."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from torchcorn.data.batches import Transform
from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.evaluation.scores import brief, gives_one_answer, out_of_fold_scores
from torchcorn.model.devices import full_float32, open_device, warn_if_bfloat16_is_slow
from torchcorn.model.footprint import refuse_giant_images, refuse_if_too_large
from torchcorn.model.parts import learning_norms, start_training
from torchcorn.model.user_module import ModuleSource, make_network
from torchcorn.recipe.files import RecipeSource
from torchcorn.runs.card import RunInfo
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.log import Listener, Log
from torchcorn.training.loop import Means, Stage, scored_row, team_outputs
from torchcorn.training.resume import first_checkpoint, recipe_for, saved_checkpoint, starting_point
from torchcorn.training.stages import cross_validate, trained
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
    Returns `run`, `step`, `best_step`, `collapsed`, and the `test` scores or None. With folds and no test split,
    those are the out-of-fold scores. On Ctrl-C or SIGTERM it saves, then raises `Interrupted`, a KeyboardInterrupt.
    """
    folder, target, overrides = Run(run), open_device(device), list(overrides)
    with ExitStack() as stack:
        stack.enter_context(full_float32(target))
        team = stack.enter_context(join_team(target))
        means = Means(team, target, module, transform, on_metrics)
        team.from_leader(lambda: stack.enter_context(folder.lock()))
        saved = team.from_leader(lambda: saved_checkpoint(folder))
        stored = saved.info if saved else team.from_leader(lambda: _first_fold(folder))
        settings = recipe_for(folder, stored, recipe, overrides, module is not None)
        refuse_giant_images(settings, target)
        imported_card = stored.card if stored and folder.origin_file.exists() else None
        job = prepare_job(settings, data, folder.packed_folder, imported_card, team, stored, overrides)
        _refuse_what_cannot_train(job, means)
        given = (job.info, module, transform is not None)
        first = partial(team.from_leader, partial(first_checkpoint, folder, *given))
        starts = [starting_point(folder, saved, *given) if saved else first()]
        saved = None  # Or its tensors would be held to the end.
        _introduce(job)
        out_of_fold = None
        if job.folds and not starts[0].is_last:
            out_of_fold = cross_validate(job, folder, means, first() if starts[0].step else starts[0])
        with trained(starts, Stage(job, folder, out_of_fold=out_of_fold), means) as (state, log):
            return _conclude(state, job, folder, means, log)


def _first_fold(run: Run) -> RunInfo | None:
    checkpoint = run.fold(1).newest()
    return checkpoint.info if checkpoint else None


def _conclude(state: TrainState, job: Job, run: Run, means: Means, log: Callable[[], Log]) -> dict[str, Any]:
    reached, team = state.step, means.team
    if state.course.served_step not in (None, reached):
        state = restore_state(team.from_leader(lambda: open_checkpoint(run.path)), means.device, means.module)
    test = scored_row(state, job.test, "test", team) if job.test else None
    if test is None and (folded := team.from_leader(lambda: out_of_fold_scores(state.info))):
        test = {"step": state.step, "split": "test", **brief(folded)}
    if test:
        log().add(test)
    best, collapsed = state.course.served_step, _collapsed(state, job, team)
    return {"run": str(run.path), "step": reached, "best_step": best, "collapsed": collapsed, "test": test}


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
        "%s training, %s validation and %s test records of %s; %s; %s steps%s.",
        *(f"{len(samples or ()):,}" for samples in (job.train, job.validation, job.test)),
        "x".join(map(str, card.shape)),
        f"{len(card.classes)} classes" if card.classes else "regression",
        f"{job.info.recipe.last_step:,}",
        f" for each of {job.folds} folds, and then on all the records" if job.folds else "",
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
