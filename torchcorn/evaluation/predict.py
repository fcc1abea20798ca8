"""`predict`: an answer for each photo, or for each sample."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcorn.data.opening import data_keys
from torchcorn.errors import InputError
from torchcorn.evaluation.answer_files import check_answers_name, write_answers
from torchcorn.evaluation.familiarity import unfamiliar_reasons
from torchcorn.evaluation.held_out import refuse_model_keys
from torchcorn.evaluation.inputs import Input, Photos, Records, open_inputs
from torchcorn.evaluation.intervals import margin_for
from torchcorn.evaluation.outputs import log_probabilities, outputs_for
from torchcorn.exporting.loading import open_model
from torchcorn.model.user_module import ModuleSource
from torchcorn.recipe.files import load_recipe
from torchcorn.runs.card import RunInfo
from torchcorn.terminal import progress

logger = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass
class _Shots:
    total: Any = 0.0  # Of their values, or of their probabilities.
    reasons: list[str] = field(default_factory=list)


def predict(
    model: str | os.PathLike[str],
    photos: Input | Iterable[Input],
    weights: str = "ema",
    device: str = "cpu",
    skip_bad: bool = False,
    module: ModuleSource | None = None,
    by_sample: bool = False,
    out: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
) -> list[Row]:
    """One row a photo: `file`, with `class` and `confidence` or with `value`, `low` and `high`, and `unfamiliar`.

    `model` is a run or an export. `photos` are files, folders, records, encoded bytes or PIL images. With `by_sample`,
    rows have `sample` and `shots` in place of `file`. They are also written to `out`, a .xlsx or .csv file.
    """
    if out is not None:
        check_answers_name(out)
    opened, overrides = open_model(model, weights, device, module=module), list(overrides)
    refuse_model_keys(overrides)
    if not by_sample and (idle := sorted(data_keys(overrides) & {"group", "labels"})):
        raise InputError(f"data.{idle[0]} says which sample each photo shows. Add --by-sample, or leave it out.")
    info, inputs = opened.info, open_inputs(photos, opened.info, overrides)
    count = sum(len(each.names) for each in inputs)
    rows: list[Row] = []
    problems: list[str] = []
    samples: dict[tuple[int, str], _Shots] = {}
    with progress("Predicting", count) as advance:
        for number, each in enumerate(inputs):
            keys = _sample_names(each, info, overrides) if by_sample else []
            for piece in each.pieces():
                problems += piece.problems
                advance(len(piece.rows) + len(piece.problems))
                if piece.pixels is None or (problems and not skip_bad):
                    continue
                outputs = outputs_for(opened.predictor, piece.pixels, opened.device)
                reasons = [""] * len(outputs)
                if info.assessment:
                    reasons = unfamiliar_reasons(info.assessment.familiar, piece.pixels, outputs)
                answers = outputs if info.card.task == "regression" else np.exp(log_probabilities(outputs))
                for row, answer, reason in zip(piece.rows, answers, reasons, strict=True):
                    if by_sample:
                        shots = samples.setdefault((number, keys[row]), _Shots())
                        shots.total += answer
                        shots.reasons.append(reason)
                    else:
                        rows.append({"file": each.names[row], **_answer(info, answer, [reason])})
    for (_, name), shots in samples.items():
        mean = shots.total / len(shots.reasons)
        rows.append({"sample": name, "shots": len(shots.reasons), **_answer(info, mean, shots.reasons)})
    if problems:
        listed = f"{len(problems):,} of {count:,} photos cannot be read:\n  " + "\n  ".join(problems)
        if not skip_bad or not rows:
            raise InputError(listed if skip_bad else f"{listed}\nPass --skip-bad to go on without them.")
        logger.warning("%s", listed)
    if out is not None:
        write_answers(rows, out)
    return rows


def _sample_names(images: Photos | Records, info: RunInfo, overrides: list[str]) -> list[str]:
    group = load_recipe(info.recipe, overrides).data.group
    try:
        samples = images.samples(group)
    except InputError:
        if group is None or group != info.recipe.data.group:
            raise
        logger.info("The recipe's data.group does not fit these names, so it is not used.")
        samples = images.samples(None)
    classes = set() if group else set(info.card.classes)  # A folder or series named after a class holds many samples.
    pairs = zip(images.names, samples, strict=True)
    return [name if sample.rpartition("/")[2] in classes and not sample.isdigit() else sample for name, sample in pairs]


def _answer(info: RunInfo, mean: np.ndarray, reasons: list[str]) -> Row:
    """From the mean value, or the mean probabilities, of shots that were unfamiliar for these reasons."""
    card, assessment = info.card, info.assessment
    row: Row
    if card.task == "classification":
        row = {"class": card.classes[mean.argmax()], "confidence": float(mean.max())}
    else:
        row = {"value" if card.value_count == 1 else "values": mean.tolist()}
    if assessment is None:
        return row
    if assessment.margins:
        margin = margin_for(assessment.margins, len(reasons))
        row |= {"low": row["value"] - margin, "high": row["value"] + margin}
    flagged = list(filter(None, reasons))
    share = f"{len(flagged)} of {len(reasons)} shots: " * (0 < len(flagged) < len(reasons))
    return row | {"unfamiliar": share + "; ".join(dict.fromkeys(flagged))}
