"""One line of the verdict."""

import math
from dataclasses import dataclass

import numpy as np

_SMALLEST_SCALE = 1e-3


@dataclass(frozen=True)
class Check:
    part: str
    name: str
    difference: float
    limit: float
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit


def difference(ours: np.ndarray | float, theirs: np.ndarray | float, least_scale: float = 0.0) -> float:
    """The largest gap, as a share of TensorFlow's largest value. Other shapes and NaN count as infinitely far."""
    if np.shape(ours) != np.shape(theirs):
        return math.inf
    with np.errstate(all="ignore"):
        gap = float(np.abs(np.subtract(ours, theirs)).max() / max(np.abs(theirs).max(), least_scale, _SMALLEST_SCALE))
    return math.inf if math.isnan(gap) else gap
