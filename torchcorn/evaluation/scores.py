"""Scores from outputs and targets."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from torchcorn.evaluation.outputs import log_probabilities
from torchcorn.runs.card import ModelCard

Scores = dict[str, Any]

MAX_CONFUSION_CLASSES = 1000
MAX_LEVELS = 30
_Z = NormalDist().inv_cdf(0.975)


def score(card: ModelCard, outputs: np.ndarray, targets: np.ndarray) -> Scores:
    if card.task == "regression":
        return _score_values(outputs, targets, card.value_mean)
    return _score_classes(outputs, targets, card.classes)


def brief(scores: Scores) -> Scores:
    """Without the tables."""
    return {key: value for key, value in scores.items() if key not in ("per_class", "confusion", "per_level")}


def headline(scores: Scores) -> str:
    if "accuracy" in scores:
        low, high = scores["accuracy_interval"]
        return f"accuracy {scores['accuracy']:.2%} (95% interval {low:.1%} to {high:.1%}) on {scores['count']:,} images"
    r2 = "" if scores["r2"] is None else f", R^2 {scores['r2']:.3f}"
    return (
        f"MAE {scores['mae']:.3g}, RMSE {scores['rmse']:.3g}{r2} on {scores['count']:,} images "
        f"(always guessing the training mean: MAE {scores['baseline_mae']:.3g})"
    )


def gives_one_answer(card: ModelCard, outputs: np.ndarray) -> str | None:
    """The answer that every output shares, or None where they differ."""
    if card.task == "regression":
        return f"{outputs.mean():.4g}" if np.ptp(outputs) < 0.01 * card.value_std else None
    answers = np.unique(outputs.argmax(1))
    return repr(card.classes[answers[0]]) if len(answers) == 1 else None


def wilson_interval(correct: int, count: int) -> tuple[float, float]:
    """A 95% interval for a proportion that stays honest near 0 and 1."""
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def _score_classes(logits: np.ndarray, targets: np.ndarray, classes: tuple[str, ...]) -> Scores:
    guesses, size = logits.argmax(1), len(classes)
    right, true, guessed = (
        np.bincount(x, minlength=size).tolist() for x in (targets[guesses == targets], targets, guesses)
    )
    confusion = None
    if size <= MAX_CONFUSION_CLASSES:
        confusion = np.bincount(targets * size + guesses, minlength=size * size).reshape(size, size).tolist()
    return {
        "count": len(targets),
        "correct": sum(right),
        "accuracy": sum(right) / len(targets),
        "accuracy_interval": list(wilson_interval(sum(right), len(targets))),
        "loss": float(-log_probabilities(logits)[np.arange(len(targets)), targets].mean()),
        "per_class": [
            {"class": name, "count": count, "recall": _ratio(hits, count), "precision": _ratio(hits, claims)}
            for name, hits, count, claims in zip(classes, right, true, guessed, strict=True)
        ],
        "confusion": confusion,
    }


def _score_values(values: np.ndarray, targets: np.ndarray, training_mean: float) -> Scores:
    errors = values - targets
    unexplained = _ratio(float(np.square(errors).mean()), float(targets.var()) if np.ptp(targets) else 0)
    levels, members = np.unique(targets, return_inverse=True)
    if len(levels) > MAX_LEVELS:  # Continuous values go into tenths, each shown at its mean.
        members = np.searchsorted(np.quantile(targets, np.linspace(0.1, 0.9, 9)), targets)
    chosen = (members == member for member in np.unique(members))
    return {
        **_error_sizes(errors),
        "r2": None if unexplained is None else 1 - unexplained,
        "baseline_mae": float(np.abs(targets - training_mean).mean()),
        "per_level": [{"level": float(f"{targets[at].mean():.7g}"), **_error_sizes(errors[at])} for at in chosen],
    }


def _error_sizes(errors: np.ndarray) -> Scores:
    return {
        "count": len(errors),
        "mae": float(np.abs(errors).mean()),
        "rmse": math.sqrt(np.square(errors).mean()),
        "bias": float(errors.mean()),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
