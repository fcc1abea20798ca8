"""Intervals that count independent samples. Errors within one lot may be as alike as they please."""

import math
from statistics import NormalDist

import numpy as np

from torchcorn.runs.card import Margins

COVERAGE = 0.9  # Of a prediction's interval. A score's is 95%.
_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(correct: float, count: float) -> tuple[float, float]:
    """A 95% interval for a proportion that stays honest near 0 and 1."""
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def accuracy_interval(is_right: np.ndarray, lots: np.ndarray) -> tuple[float, float]:
    """Wilson's, on the effective count: the number of independent answers that would vary as much as these do."""
    share, lot_count, count = float(is_right.mean()), len(np.unique(lots)), float(len(is_right))
    if lot_count < count:
        variance = _variance_of_mean(is_right, lots) if lot_count > 1 else 0
        count = min(max(share * (1 - share) / variance, lot_count), count) if variance else lot_count
    return wilson_interval(share * count, count)


def mean_interval(sizes: np.ndarray, lots: np.ndarray) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of error sizes, on a log scale because they are skewed."""
    mean, lot_count = float(sizes.mean()), len(np.unique(lots))
    if lot_count < 2:
        return None
    spread = student_bound(0.95, lot_count - 1) * math.sqrt(_variance_of_mean(sizes, lots)) / mean if mean else 0
    return mean * math.exp(-spread), mean * math.exp(spread)


def margins_from(photo_errors: np.ndarray, sample_errors: np.ndarray, shots: float, lot_count: int) -> Margins:
    photo, sample = (_conformal_bound(np.abs(errors), lot_count) for errors in (photo_errors, sample_errors))
    return Margins(photo=max(photo, sample), sample=sample, shots=shots)


def margin_for(margins: Margins, shots: int) -> float:
    """With fewer shots than the held-out samples had, the part of the error that averages out grows as 1 / shots."""
    if shots >= margins.shots:
        return margins.sample if shots > 1 else margins.photo
    share = (1 / shots - 1 / margins.shots) / (1 - 1 / margins.shots)
    return math.sqrt(share * margins.photo**2 + (1 - share) * margins.sample**2)


def student_bound(coverage: float, freedom: int) -> float:
    """The bound that holds |t| with this chance. For t = sqrt(n) tan(a), the density of a is cos(a) ** (n - 1)."""
    freedom, edges = min(freedom, 10_000), np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(coverage * mass[-1], mass, edges[1:]))


def _conformal_bound(sizes: np.ndarray, lot_count: int) -> float:
    """The conformal quantile, which allows for few samples. Below nine it does not exist, and Student's stands in."""
    level = math.ceil(round((lot_count + 1) * COVERAGE, 9)) / lot_count
    if level <= 1:
        return float(np.quantile(sizes, level, method="inverted_cdf"))
    return student_bound(COVERAGE, lot_count) * math.sqrt(np.square(sizes).mean())


def _variance_of_mean(values: np.ndarray, lots: np.ndarray) -> float:
    """The cluster-robust estimate."""
    totals = np.bincount(np.unique(lots, return_inverse=True)[1], values - values.mean())
    return float(np.square(totals).sum()) * len(totals) / (len(totals) - 1) / len(values) ** 2
