"""Scores from verdicts. A sample counts once, with the mean answer of its shots."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcorn.data.samples import Samples
from torchcorn.evaluation.intervals import accuracy_interval, mean_interval
from torchcorn.evaluation.verdicts import VERDICT, judge, model_verdicts, one_for_each_sample
from torchcorn.runs.card import ModelCard, RunInfo

Scores = dict[str, Any]

MAX_CONFUSION_CLASSES = 1000
MAX_LEVELS = 30
# What a score that is not simply held out is called, by its `scored`.
CAVEATS = {
    "out-of-fold": "out of fold",
    "training": "a training score, which says nothing of new data",
    "validation": "a validation score, on images that were scored during training",
    "unchecked": "possibly a training score",
}


def score(card: ModelCard, outputs: np.ndarray, targets: np.ndarray) -> Scores:
    """Of independent images."""
    return scores_from(card, judge(card, outputs, targets))


def score_model(
    predictor: Any,
    samples: Samples,
    device: torch.device | str = "cpu",
    share: Callable[[int], slice] = slice,
    collect: Callable[[np.ndarray], list[np.ndarray]] = lambda own: [own],
) -> Scores:
    """Each process scores its `share` of the samples, and `collect` gives it everyone's."""
    units = np.unique(samples.units)
    own = samples.subset(np.isin(samples.units, units[share(len(units))]))
    return scores_from(predictor.card, np.concatenate(collect(model_verdicts(predictor, own, device))))


def out_of_fold_verdicts(info: RunInfo) -> np.ndarray:
    return np.frombuffer(info.assessment.out_of_fold if info.assessment else b"", VERDICT)


def out_of_fold_scores(info: RunInfo) -> Scores | None:
    verdicts = out_of_fold_verdicts(info)
    return {"scored": "out-of-fold", **scores_from(info.card, verdicts)} if len(verdicts) else None


def scores_from(card: ModelCard, verdicts: np.ndarray) -> Scores:
    by_sample = one_for_each_sample(verdicts)
    counts = {"count": len(verdicts), "samples": len(np.unique(verdicts["lot"])), "answers": len(by_sample)}
    if card.task == "regression":
        photo_mae = float(np.abs(verdicts["said"] - verdicts["target"]).mean())
        return {**counts, "photo_mae": photo_mae, **_score_values(by_sample, card.value_mean)}
    photo_accuracy = float((verdicts["said"] == verdicts["target"]).mean())
    of_photos = {"photo_accuracy": photo_accuracy, "loss": float(verdicts["loss"].mean())}
    return {**counts, **of_photos, **_score_classes(by_sample, card.classes)}


def brief(scores: Scores) -> Scores:
    """Without the tables."""
    return {key: value for key, value in scores.items() if key not in ("per_class", "confusion", "per_level")}


def headline(scores: Scores) -> str:
    """Also of a row that version 0.1.0 logged, which counts images only."""
    caveat = f", {CAVEATS[scores['scored']]}" if scores.get("scored") in CAVEATS else ""
    if "accuracy" in scores:
        return f"accuracy {scores['accuracy']:.2%}{interval_text(scores)} on {extent(scores)}{caveat}"
    r2 = "" if scores["r2"] is None else f", R^2 {scores['r2']:.3f}"
    return (
        f"MAE {scores['mae']:.3g}{interval_text(scores)}, RMSE {scores['rmse']:.3g}{r2} on {extent(scores)}{caveat} "
        f"(always guessing the training mean: MAE {scores['baseline_mae']:.3g})"
    )


def interval_text(scores: Scores) -> str:
    if "accuracy" in scores:
        return " (95% interval {:.1%} to {:.1%})".format(*scores["accuracy_interval"])
    return " (95% interval {:.3g} to {:.3g})".format(*bounds) if (bounds := scores.get("mae_interval")) else ""


def extent(scores: Scores) -> str:
    """What stands behind a score, as in "60 images of 12 samples in 4 lots"."""
    images = scores["count"]
    samples, lots = scores.get("answers") or images, scores.get("samples") or images
    text = _counted(images, "image") + f" of {_counted(samples, 'sample')}" * (samples < images)
    return text + f" in {_counted(lots, 'lot')}" * (lots < samples)


def gives_one_answer(card: ModelCard, outputs: np.ndarray) -> str | None:
    """The answer that every output shares, or None where they differ. Class numbers may stand for logits."""
    if card.task == "regression":
        return f"{outputs.mean():.4g}" if np.ptp(outputs) < 0.01 * card.value_std else None
    answers = np.unique(outputs.argmax(1) if outputs.ndim == 2 else outputs)
    return repr(card.classes[int(answers[0])]) if len(answers) == 1 else None


def _score_classes(by_sample: np.ndarray, classes: tuple[str, ...]) -> Scores:
    guesses, targets, size = by_sample["sample_said"].astype(int), by_sample["target"].astype(int), len(classes)
    right, true, guessed = (
        np.bincount(x, minlength=size).tolist() for x in (targets[guesses == targets], targets, guesses)
    )
    confusion = None
    if size <= MAX_CONFUSION_CLASSES:
        confusion = np.bincount(targets * size + guesses, minlength=size * size).reshape(size, size).tolist()
    return {
        "correct": sum(right),
        "accuracy": sum(right) / len(targets),
        "accuracy_interval": list(accuracy_interval(guesses == targets, by_sample["lot"])),
        "per_class": [
            {"class": name, "count": count, "recall": _ratio(hits, count), "precision": _ratio(hits, claims)}
            for name, hits, count, claims in zip(classes, right, true, guessed, strict=True)
        ],
        "confusion": confusion,
    }


def _score_values(by_sample: np.ndarray, training_mean: float) -> Scores:
    targets = by_sample["target"]
    errors = by_sample["sample_said"] - targets
    unexplained = _ratio(float(np.square(errors).mean()), float(targets.var()) if np.ptp(targets) else 0)
    levels, members = np.unique(targets, return_inverse=True)
    if len(levels) > MAX_LEVELS:  # Continuous values go into tenths, each shown at its mean.
        members = np.searchsorted(np.quantile(targets, np.linspace(0.1, 0.9, 9)), targets)
    chosen = (members == member for member in np.unique(members))
    interval = mean_interval(np.abs(errors), by_sample["lot"])
    return {
        **_error_sizes(errors),
        "mae_interval": list(interval) if interval else None,
        "r2": None if unexplained is None else 1 - unexplained,
        "baseline_mae": float(np.abs(targets - training_mean).mean()),
        "per_level": [
            {"level": float(f"{targets[at].mean():.7g}"), "count": int(at.sum()), **_error_sizes(errors[at])}
            for at in chosen
        ],
    }


def _error_sizes(errors: np.ndarray) -> Scores:
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": math.sqrt(np.square(errors).mean()),
        "bias": float(errors.mean()),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
