"""`evaluate`: score a model once, or each checkpoint of a run as it appears."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.evaluation.class_order import check_matched_order
from torchcorn.evaluation.held_out import Chosen, open_test_set
from torchcorn.evaluation.scores import Scores, gives_one_answer, out_of_fold_verdicts, scores_from
from torchcorn.evaluation.verdicts import model_verdicts
from torchcorn.exporting.loading import OpenModel, model_from, open_model
from torchcorn.model.user_module import ModuleSource
from torchcorn.runs.checkpoint import DamagedCheckpoint, read_checkpoint
from torchcorn.runs.folder import Run, run_of
from torchcorn.runs.metrics import read_metrics
from torchcorn.terminal import progress

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


def evaluate(
    run: str | os.PathLike[str],
    data: DataSource,
    weights: str = "ema",
    overrides: Iterable[str] = (),
    device: str = "cpu",
    module: ModuleSource | None = None,
    include_training: bool = False,
) -> Scores:
    """Score every test image that the model has not seen. `run` may also be a checkpoint or an export.

    `overrides` are `data.*` keys, for data that is laid out differently from the training data. `scored` in the
    result says what the images were to the model; with `include_training`, none is left out.
    """
    model = open_model(run, weights, device, module=module)
    with open_test_set(data, model.info, run_of(run), overrides, include_training) as chosen:
        return examine(model, chosen, weights)[0]


def watch(
    run: str | os.PathLike[str],
    data: DataSource,
    weights: str = "ema",
    overrides: Iterable[str] = (),
    device: str = "cpu",
    module: ModuleSource | None = None,
    include_training: bool = False,
) -> Iterator[Scores]:
    """Score the newest checkpoint and each one after it, until the run's last step. The run need not exist yet."""
    if Path(run).is_file():
        raise InputError(f"{run} is a file, and --watch needs a run folder.")
    overrides, seen = list(overrides), None
    with ExitStack() as stack:
        for path in _new_checkpoints(Run(run)):
            try:
                checkpoint = read_checkpoint(path)
            except (DamagedCheckpoint, FileNotFoundError):
                logger.warning("%s is damaged or was already replaced, and is passed over.", path)
                continue
            model = model_from(checkpoint, weights, device, module=module)
            if model.info.seen != seen:  # An imported run has seen nothing until it is trained.
                seen = model.info.seen
                chosen = stack.enter_context(open_test_set(data, model.info, Run(run), overrides, include_training))
            yield examine(model, chosen, weights)[0]
            if checkpoint.is_last and not _is_extended(Run(run), model.step):
                return


def examine(model: OpenModel, chosen: Chosen, weights: str = "ema") -> tuple[Scores, np.ndarray]:
    """The scores, and the verdicts behind them. On its own data, a cross-validated model gives those out of fold."""
    card, samples = model.info.card, chosen.samples
    verdicts, scored = out_of_fold_verdicts(model.info), "out-of-fold"
    is_own_data = chosen.is_all_training_data and Counter(verdicts["target"]) <= Counter(samples.targets)
    if not (len(verdicts) and is_own_data and weights == "ema"):
        with progress("Evaluating", len(samples)) as advance:
            verdicts, scored = model_verdicts(model.predictor, samples, model.device, advance), chosen.scored
    if samples.matched_by_number:
        check_matched_order(card, samples, verdicts)
    if scored == "training":
        logger.warning("The model was trained on these images, so this is a training score.")
    if (answer := gives_one_answer(card, verdicts["said"])) is not None and np.ptp(samples.targets) > 0:
        logger.warning("The model gives one answer, %s, for every image.", answer)
    return {"step": model.step, "weights": model.weights, "scored": scored, **scores_from(card, verdicts)}, verdicts


def _new_checkpoints(run: Run) -> Iterator[Path]:
    seen = set(list(run.checkpoints())[:-1])
    if not run.checkpoints():
        logger.info("Waiting for a checkpoint in %s.", run.path)
    while True:
        if fresh := [(step, path) for step, path in run.checkpoints().items() if step not in seen]:
            seen.add(fresh[0][0])
            yield fresh[0][1]
        else:
            time.sleep(POLL_SECONDS)


def _is_extended(run: Run, step: int) -> bool:
    """Whether a trainer has gone past the step at which this checkpoint's run ended."""
    return any(row["step"] > step for row in read_metrics(run.metrics_file))
