"""`train`: take the run folder, open the data, find the starting point, loop, and score."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from torchcorn.data.batches import Transform
from torchcorn.errors import InputError
from torchcorn.evaluation.scores import brief, gives_one_answer, out_of_fold_scores
from torchcorn.model.devices import full_float32, open_device, warn_if_bfloat16_is_slow
from torchcorn.model.footprint import refuse_giant_images, refuse_if_too_large
from torchcorn.model.parts import learning_norms, start_training
from torchcorn.model.user_module import ModuleSource, make_network
from torchcorn.recipe.files import RecipeSource
from torchcorn.records.sources.locate import Source
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.assessment import scored_row, team_outputs
from torchcorn.training.folds import cross_validate
from torchcorn.training.job import Job, prepare_job
from torchcorn.training.log import Log
from torchcorn.training.loop import run_loop
from torchcorn.training.resume import first_checkpoint, new_recipe, resumed, same_recipe
from torchcorn.training.stage import Listener, Stage
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.team import Team, join_team

logger = logging.getLogger(__name__)

_COLLAPSE_SAMPLES = 128


def train(
    recipe: RecipeSource,
    data: Source,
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
        team.from_leader(lambda: stack.enter_context(folder.lock()))
        saved, stored = team.from_leader(lambda: _what_is_stored(folder))
        if stored and stored.data:
            settings = same_recipe(folder, stored, recipe, overrides, has_module=module is not None)
        else:
            settings = new_recipe(recipe, overrides, has_module=module is not None, is_imported=stored is not None)
        refuse_giant_images(settings, target)
        job = prepare_job(settings, data, folder.packed_folder, team, stored, overrides)
        stage = Stage(job, folder, team, target, module, transform, on_metrics)
        _refuse_what_cannot_train(stage)

        start = resumed(stage, saved) if saved else team.from_leader(lambda: first_checkpoint(stage))
        _introduce(job)
        if (folds := job.info.recipe.train.folds) and not start.is_last:
            first = team.from_leader(lambda: first_checkpoint(stage)) if saved and saved.info.data else start
            stage = replace(stage, out_of_fold=cross_validate(stage, folds, first))
            del first
        state = stage.state_from(start)
        del saved, start  # Or their tensors would be held to the end.
        if not state.step:
            logger.info("The network has %s weights.", f"{sum(part.numel() for part in state.network.parameters()):,}")
        log = stack.enter_context(Log(state, stage))
        run_loop(state, stage, log)
        return _conclude(state, stage, log)


def _what_is_stored(run: Run) -> tuple[Checkpoint | None, RunInfo | None]:
    """The checkpoint to resume from, and how the run began, which until the folds are done only they can say."""
    saved = run.newest()
    if saved is None and run.origin_file.exists():
        raise InputError(f"{run.path} was imported, and has no usable checkpoint left. Import it again.")
    if saved and saved.info.data:
        return saved, saved.info
    begun = next(filter(None, map(Run.newest, run.folds())), saved)
    return saved, begun.info if begun else None


def _refuse_what_cannot_train(stage: Stage) -> None:
    info, recipe, ranks = stage.job.info, stage.job.info.recipe, stage.team.size
    if recipe.train.precision == "float64" and stage.device.type == "mps":
        raise InputError("MPS has no float64. Use train.precision=float32 or --device cpu.")
    if recipe.train.precision == "bfloat16":
        warn_if_bfloat16_is_slow(stage.device)
    if recipe.train.patience and not stage.job.validation:
        raise InputError(
            "train.patience needs a validation split, and this run has none. Hold one out with "
            "--set data.validation=0.2; the test split never chooses a model."
        )
    network = make_network(info, stage.module, fresh=False)
    start_training(network, recipe.model.freeze)
    if recipe.train.batch_size < (least := ranks * (2 if learning_norms(network) else 1)):
        raise InputError(
            f"train.batch_size is {recipe.train.batch_size}, but must be at least {least}: "
            "each process needs one image, or two with batch normalisation."
        )
    refuse_if_too_large(network, info, -(-recipe.train.batch_size // ranks), stage.device)


def _introduce(job: Job) -> None:
    card, recipe, layout = job.info.card, job.info.recipe, job.train.dataset.layout
    if layout.form != "packed":  # Records may hold several keys that would do.
        logger.info("Images come from %s, and labels from %s.", layout.image_key, layout.label_key)
    logger.info(
        "%s training, %s validation and %s test records of %s; %s; %s steps%s.",
        *(f"{len(samples or ()):,}" for samples in (job.train, job.validation, job.test)),
        "x".join(map(str, card.shape)),
        f"{len(card.classes)} classes" if card.classes else "regression",
        f"{recipe.last_step:,}",
        f" for each of {recipe.train.folds} folds, and then on all the records" if recipe.train.folds else "",
    )


def _conclude(state: TrainState, stage: Stage, log: Log) -> dict[str, Any]:
    reached, job, team = state.step, stage.job, stage.team
    state.info = team.from_leader(lambda: state.info)  # Only the leader has assessed the model.
    if state.course.served_step not in (None, reached):
        best = team.from_leader(lambda: open_checkpoint(stage.run.path))
        state = restore_state(best, stage.device, stage.module)
    test = scored_row(state, job.test, "test", team) if job.test else None
    if test is None and (folded := out_of_fold_scores(state.info)):
        test = {"step": state.step, "split": "test", **brief(folded)}
    if test:
        log.add(test)
    collapsed = _collapsed(state, job, team)
    if log.failure:
        raise log.failure
    best_step = state.course.served_step
    return {"run": str(stage.run.path), "step": reached, "best_step": best_step, "collapsed": collapsed, "test": test}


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
