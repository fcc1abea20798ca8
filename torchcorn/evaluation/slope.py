"""Slope correction. Answers for new samples lean towards the training mean, and held-out ones show how far."""

import numpy as np

from torchcorn.evaluation.verdicts import one_for_each_sample

# Cross-validation biases a weak model's slope downwards, so answers are never drawn in.
_LEAST, _MOST = 1.0, 1.2


def corrected(verdicts: np.ndarray, mean: float) -> tuple[float, np.ndarray]:
    """The least-squares stretch about `mean`, and the verdicts with each lot stretched as the other lots say."""
    samples = one_for_each_sample(verdicts)
    lots, members = np.unique(samples["lot"], return_inverse=True)
    said, true = samples["sample_said"] - mean, samples["target"] - mean
    products, squares = np.bincount(members, said * true), np.bincount(members, said * said)
    by_others = _stretch(products.sum() - products, squares.sum() - squares)[np.searchsorted(lots, verdicts["lot"])]
    stretched = verdicts.copy()
    for key in ("said", "sample_said"):
        stretched[key] = mean + by_others * (verdicts[key] - mean)
    return float(_stretch(products.sum(), squares.sum())), stretched


def _stretch(products: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return np.divide(products, squares, out=np.ones_like(products), where=squares > 0).clip(_LEAST, _MOST)
