"""What the report says about one run."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from torchcorn.data.history import kept_pack
from torchcorn.data.opening import DataSource, data_keys
from torchcorn.data.samples import Samples, record_name
from torchcorn.errors import InputError
from torchcorn.evaluation.evaluate import examine
from torchcorn.evaluation.held_out import open_test_set
from torchcorn.evaluation.outputs import outputs_for
from torchcorn.evaluation.scores import Scores, headline, out_of_fold_scores, out_of_fold_verdicts
from torchcorn.evaluation.tables import Table, detail_table
from torchcorn.exporting.loading import OpenModel, open_model
from torchcorn.model.user_module import ModuleSource
from torchcorn.recipe.files import dump_recipe, load_recipe
from torchcorn.reporting.pictures import bias_over_range, png_bytes, predicted_against_true
from torchcorn.reporting.summary_text import summary_of, title_of
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.folder import Run, run_of
from torchcorn.runs.metrics import read_metrics

logger = logging.getLogger(__name__)

MISTAKES_SHOWN = 18
MAX_MATRIX_CLASSES = 50
_GAINS = (0.75, 0.88, 1.12, 1.25)
_LIGHTING_IMAGES = 100


def run_section(
    path: Path, data: DataSource | None, overrides: list[str], module: ModuleSource | None = None
) -> dict[str, Any]:
    """Pictures need the images. Without them the section keeps the curves and the stored or logged score."""
    model, run = open_model(path, module=module), run_of(path)
    info, is_export = model.info, path.is_file() and path.suffix != ".safetensors"
    log = [] if is_export else read_metrics(run.metrics_file)
    section: dict[str, Any] = {}
    scores: Scores | None
    try:
        with open_test_set(data or _own_data(info, run), info, run, overrides) as chosen:
            scores, verdicts = examine(model, chosen)
            if not data and scores["scored"] not in ("held-out", "out-of-fold"):
                raise InputError("its data has no test images that it has not seen.")
            section["lighting"] = _lighting(model, chosen.samples)
            # Stored verdicts number the records of the run's own data.
            if scores["scored"] != "out-of-fold" or (
                info.data and info.data.fingerprint == chosen.samples.dataset.fingerprint
            ):
                section["mistakes"] = _worst(info.card, verdicts, chosen.samples)
    except InputError as error:
        if data or overrides:
            raise
        scores, verdicts = out_of_fold_scores(info), out_of_fold_verdicts(info)
        lacks = "pictures" if scores else "per-class figures"
        logger.warning("The report on %s has no %s: %s Pass --data to add them.", path, lacks, error)
    if scores:
        section |= _details(info.card, scores, verdicts)
    elif info.seen or not info.recipe.train.start_from:  # Version 0.1.0 scored what an earlier run had trained on.
        scores = next((row for row in reversed(log) if row["split"] == "test" and row["step"] == model.step), None)
    named = load_recipe(info.recipe, [key for key in overrides if data_keys([key]) == {"quantity"}])
    info = replace(info, recipe=named)
    return section | {
        "name": str(path),
        "title": title_of(info),
        "summary": summary_of(info, scores, is_own_data=not data),
        "headline": headline(scores) if scores else None,
        "log": log,
        "step": model.step,
        "weights": model.weights,
        "recipe": dump_recipe(info.recipe),
        "versions": info.versions,
    }


def _own_data(info: RunInfo, run: Run) -> DataSource:
    if info.data is None or not (info.data.has_test_split or info.data.folds):
        raise InputError("the run has no test data.")
    source = kept_pack(info.data, run.packed_folder) if info.data.packed else info.data.source
    if not source:
        raise InputError("its records are not at hand.")
    return source


def _details(card: ModelCard, scores: Scores, verdicts: np.ndarray) -> dict[str, Any]:
    section = {"table": detail_table(scores)}
    if card.task == "regression":
        return section | {"scatter": predicted_against_true(verdicts), "bias": bias_over_range(verdicts)}
    shows_matrix = len(card.classes) <= MAX_MATRIX_CLASSES
    return section | {"classes": card.classes, "confusion": scores["confusion"] if shows_matrix else None}


def _lighting(model: OpenModel, samples: Samples) -> Table:
    """How far the answers move when every pixel is multiplied by a gain."""
    is_regression = model.info.card.task == "regression"

    def answers(gain: float) -> np.ndarray:
        batches = samples.spread(_LIGHTING_IMAGES).pixel_batches()
        lit = ((pixels * gain).round().clamp(0, 255).to(torch.uint8) for pixels in batches)
        outputs = np.concatenate([outputs_for(model.predictor, pixels, model.device) for pixels in lit])
        return outputs if is_regression else outputs.argmax(1)

    usual, rows = answers(1.0), []
    for gain in _GAINS:
        moves = answers(gain) - usual
        cells = (
            [f"{np.abs(moves).mean():.3g}", f"{moves.mean():+.3g}"] if is_regression else [f"{np.mean(moves != 0):.0%}"]
        )
        rows.append([f"{abs(gain - 1):.0%} {'darker' if gain < 1 else 'brighter'}", *cells])
    return ["photos", *(["answer moves by", "net"] if is_regression else ["answers that change"])], rows


def _worst(card: ModelCard, verdicts: np.ndarray, samples: Samples) -> list[dict[str, Any]]:
    """The largest errors, or the wrong answers that gave the true class the least chance."""
    if card.task == "regression":
        worst = verdicts[np.argsort(-np.abs(verdicts["said"] - verdicts["target"]))[:MISTAKES_SHOWN]]
        answers = [(f"{row['target']:g}", f"{row['said']:.4g}") for row in worst]
    else:
        wrong = verdicts[verdicts["said"] != verdicts["target"]]
        worst = wrong[np.argsort(-wrong["loss"])[:MISTAKES_SHOWN]]
        answers = [
            (card.classes[int(row["target"])], f"{card.classes[int(row['said'])]} ({row['confidence']:.0%})")
            for row in worst
        ]
    dataset = samples.dataset
    return [
        {
            "name": record_name(dataset, record),
            "true": true,
            "said": said,
            "png": png_bytes(dataset.gather([record])[0][0], 128),
        }
        for record, (true, said) in zip(worst["record"].tolist(), answers, strict=True)
    ]
