"""Cross-validation: a model for each fold, each in a run folder of its own."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from torchcorn.data.splitting import assign_folds
from torchcorn.runs.checkpoint import Checkpoint, write_checkpoint
from torchcorn.training.assessment import team_outputs
from torchcorn.training.log import Log
from torchcorn.training.loop import run_loop
from torchcorn.training.resume import resumed
from torchcorn.training.stage import Stage

logger = logging.getLogger(__name__)


def cross_validate(whole: Stage, folds: int, first: Checkpoint) -> np.ndarray:
    """An output for each training image, from the model that left its fold out. Each model starts from `first`."""
    job, recipe, outputs = whole.job, whole.job.info.recipe, []
    fold_of = assign_folds(job.train, folds, recipe.data.split_seed)
    # The same initial weights may not be there after a restart, as with an instance's random ones.
    keep_first = partial(write_checkpoint, whole.run.fold_start_file, first)
    for fold in range(1, folds + 1):
        held = fold_of == fold - 1
        logger.info("Fold %d of %d leaves out %s images.", fold, folds, f"{held.sum():,}")
        part = replace(job, train=job.train.subset(~held), validation=job.train.subset(held), test=None)
        stage = replace(whole, job=part, run=whole.run.fold(fold), fold=fold, on_begin=keep_first)
        state = stage.state_from(stage.team.from_leader(partial(_start, stage, first)))
        with Log(state, stage) as log:
            run_loop(state, stage, log)
        outputs.append(team_outputs(state, job.train.subset(held), stage.team))
    logger.info("Training the final model on every sample.")
    return np.concatenate(outputs)[np.argsort(np.argsort(fold_of, kind="stable"))]


def _start(stage: Stage, first: Checkpoint) -> Checkpoint:
    saved = stage.run.newest()
    return resumed(stage, saved) if saved else first
