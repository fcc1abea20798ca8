"""What the report says about one run."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from torchcorn.data.opening import DataSource
from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.evaluation.evaluate import held_out_samples, outputs_of, scores_of
from torchcorn.evaluation.outputs import log_probabilities
from torchcorn.evaluation.scores import headline
from torchcorn.evaluation.tables import detail_table
from torchcorn.exporting.loading import OpenModel, model_from
from torchcorn.recipe.files import dump_recipe
from torchcorn.reporting.pictures import png_bytes, predicted_against_true
from torchcorn.runs.card import ModelCard
from torchcorn.runs.folder import Run, open_checkpoint, run_of
from torchcorn.runs.metrics import read_metrics

logger = logging.getLogger(__name__)

MISTAKES_SHOWN = 18
MAX_MATRIX_CLASSES = 50


def run_section(path: Path, data: DataSource | None, overrides: list[str]) -> dict[str, Any]:
    """Scores and pictures need the test images. Without them the section keeps the curves and the logged score."""
    model, run = model_from(open_checkpoint(path), "ema"), run_of(path)
    log = read_metrics(run.metrics_file)
    logged_test = next((row for row in reversed(log) if row["split"] == "test" and row["step"] == model.step), None)
    section = {
        "name": str(path),
        "log": log,
        "step": model.step,
        "weights": model.weights,
        "recipe": dump_recipe(model.info.recipe),
        "versions": model.info.versions,
        "headline": headline(logged_test) if logged_test else None,
    }
    try:
        with held_out_samples(model, path, data or _own_data(model, run), overrides) as samples:
            return section | _scored(model, samples)
    except InputError as error:
        if data or overrides:
            raise
        logger.warning("The report on %s has no per-class figures: %s Pass --data to add them.", path, error)
        return section


def _own_data(model: OpenModel, run: Run) -> DataSource:
    trained_on = model.info.data
    if trained_on is None or not trained_on.has_test_split:
        raise InputError("the run has no test data.")
    return run.packed_folder / trained_on.packed if trained_on.packed else trained_on.source


def _scored(model: OpenModel, samples: Samples) -> dict[str, Any]:
    card, outputs = model.info.card, outputs_of(model, samples)
    scores = scores_of(model, outputs, samples)
    section = {"headline": headline(scores), "table": detail_table(scores), "mistakes": _worst(card, outputs, samples)}
    if card.task == "regression":
        return section | {"scatter": predicted_against_true(outputs, samples.targets)}
    shows_matrix = len(card.classes) <= MAX_MATRIX_CLASSES
    return section | {"classes": card.classes, "confusion": scores["confusion"] if shows_matrix else None}


def _worst(card: ModelCard, outputs: np.ndarray, samples: Samples) -> list[dict[str, Any]]:
    """The largest errors, or the wrong answers that gave the true class the least chance."""
    targets = samples.targets
    if card.task == "regression":
        positions = np.argsort(-np.abs(outputs - targets))[:MISTAKES_SHOWN]
        answers = [(f"{targets[at]:g}", f"{outputs[at]:.4g}") for at in positions]
    else:
        chances, guesses = log_probabilities(outputs), outputs.argmax(1)
        wrong = np.flatnonzero(guesses != targets)
        positions = wrong[np.argsort(chances[wrong, targets[wrong]])][:MISTAKES_SHOWN]
        answers = [
            (card.classes[targets[at]], f"{card.classes[guesses[at]]} ({np.exp(chances[at].max()):.0%})")
            for at in positions
        ]
    return [
        {"name": samples.name(at), "true": true, "said": said, "png": png_bytes(samples.pixels(at[None])[0], 128)}
        for at, (true, said) in zip(positions, answers, strict=True)
    ]
