"""What the labels say of an import and its original, beyond their agreeing with each other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchcorn.data.samples import Samples
from torchcorn.evaluation.scores import scores_from
from torchcorn.evaluation.verdicts import judge
from torchcorn.runs.card import ModelCard

Range = tuple[float, float]

USUAL_RANGES: tuple[Range, ...] = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))
_LEAST_IMAGES, _LEAST_GAIN = 30, 0.1


def better_range(own: Range, samples: Samples, answers: Callable[[Range], np.ndarray]) -> dict[str, Any] | None:
    """A range of pixels on which the original does far better than on the import's. Both sides share such a mistake."""
    if len(samples) < _LEAST_IMAGES or (right := answers(own) == samples.targets).mean() > 1 - _LEAST_GAIN:
        return None
    tried = {other: answers(other) == samples.targets for other in USUAL_RANGES}
    best = max(tried, key=lambda other: tried[other].sum())
    by_guessing = np.bincount(samples.targets).max() / len(samples)
    if tried[best].mean() < (1 + by_guessing) / 2 or not _is_gain(tried[best].astype(float) - right, _LEAST_GAIN):
        return None
    return {
        "range": best,
        "accuracy": float(tried[best].mean()),
        "in_place_of": float(right.mean()),
        "count": len(samples),
    }


def is_worse(card: ModelCard, ours: np.ndarray, theirs: np.ndarray, samples: Samples | None) -> bool:
    """Whether the import's errors exceed the original's on the same images, by more than chance and a hundredth."""
    if samples is None:
        return False
    targets = samples.targets
    if card.task == "classification":
        errors, least = [(outputs.argmax(1) != targets).astype(float) for outputs in (ours, theirs)], 0.01
    else:
        errors, least = [np.abs(outputs[:, 0] - targets) for outputs in (ours, theirs)], 0.01 * targets.std()
    return _is_gain(errors[0] - errors[1], least)


def score_of(card: ModelCard, outputs: np.ndarray, samples: Samples | None) -> dict[str, Any]:
    if samples is None:
        return {}
    with np.errstate(all="ignore"):
        verdicts = judge(card, outputs[:, 0] if card.task == "regression" else outputs, samples.targets, samples)
        return {key: value for key, value in scores_from(card, verdicts).items() if key in ("accuracy", "mae")}


def _is_gain(gains: np.ndarray, least: float) -> bool:
    return bool(gains.mean() > max(least, 3 * gains.std() / len(gains) ** 0.5))
