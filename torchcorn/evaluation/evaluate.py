"""`evaluate`: score a model once, or each checkpoint of a run as it appears."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np

from torchcorn.data.opening import DataSource
from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.evaluation.held_out import open_test_set
from torchcorn.evaluation.outputs import model_outputs
from torchcorn.evaluation.scores import Scores, gives_one_answer, score
from torchcorn.exporting.loading import OpenModel, model_from, open_model
from torchcorn.packing.folders import label_candidates
from torchcorn.recipe.files import load_recipe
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
) -> Scores:
    """Score every test record once. `run` may also be a checkpoint or an export.

    `overrides` are `data.*` keys, for data that is laid out differently from the training data.
    """
    model = open_model(run, weights, device)
    with held_out_samples(model, run, data, overrides) as samples:
        return scores_of(model, outputs_of(model, samples), samples)


def watch(
    run: str | os.PathLike[str],
    data: DataSource,
    weights: str = "ema",
    overrides: Iterable[str] = (),
    device: str = "cpu",
) -> Iterator[Scores]:
    """Score the newest checkpoint and each one after it, until the run's last step. The run need not exist yet."""
    if Path(run).is_file():
        raise InputError(f"{run} is a file, and --watch needs a run folder.")
    with ExitStack() as stack:
        samples = None
        for path in _new_checkpoints(Run(run)):
            try:
                model = model_from(read_checkpoint(path), weights, device)
            except (DamagedCheckpoint, FileNotFoundError):
                logger.warning("%s is damaged or was already replaced, and is passed over.", path)
                continue
            samples = samples or stack.enter_context(held_out_samples(model, run, data, overrides))
            yield scores_of(model, outputs_of(model, samples), samples)
            if model.step >= model.info.recipe.last_step and not _is_extended(Run(run), model.step):
                return


def held_out_samples(
    model: OpenModel, run: str | os.PathLike[str], data: DataSource, overrides: Iterable[str] = ()
) -> AbstractContextManager[Samples]:
    overrides = list(overrides)
    if others := [override for override in overrides if not override.strip().startswith("data.")]:
        raise InputError(f"Only data.* keys can be set when evaluating, not {others[0]}.")
    settings = load_recipe(model.info.recipe, [*_training_only(model, data), *overrides]).data
    return open_test_set(data, model.info, settings, run_of(run).packed_folder)


def outputs_of(model: OpenModel, samples: Samples) -> np.ndarray:
    with progress("Evaluating", len(samples)) as advance:
        return model_outputs(model.predictor, samples, model.device, advance)


def scores_of(model: OpenModel, outputs: np.ndarray, samples: Samples) -> Scores:
    answer = gives_one_answer(model.info.card, outputs)
    if answer is not None and np.ptp(samples.targets) > 0:
        logger.warning("The model gives one answer, %s, for every image.", answer)
    return {"step": model.step, "weights": model.weights, **score(model.info.card, outputs, samples.targets)}


def _training_only(model: OpenModel, data: DataSource) -> list[str]:
    """Overrides that clear what the recipe says of the training photos' label file, where `data` is other photos.

    That file would label any photo of the same name, such as IMG_0001.jpg, and another file may order its columns
    otherwise. A heading and a decimal mark still apply, if there is a file for them.
    """
    folder = Path(data)
    if model.info.data and folder.resolve() == Path(model.info.data.source).resolve():
        return []
    if not (folder.is_dir() and label_candidates(folder)):
        return ["data.labels=", "data.label_column=", "data.decimal="]
    is_position = str(model.info.recipe.data.label_column).isdigit()
    return ["data.labels=", "data.label_column="] if is_position else ["data.labels="]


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
