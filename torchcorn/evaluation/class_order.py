"""Where only one side names its classes, they are matched by number. The answers show when that is wrong."""

from collections.abc import Sequence

import numpy as np

from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.runs.card import ModelCard

_LEAST_FIT = 0.6  # Of the records whose class would change, the share that the other order must get right.
_LEAST_GAIN = 3  # And how many times the share that the present order gets right.
_LEAST_EVIDENCE = 3


def check_matched_order(card: ModelCard, samples: Samples, verdicts: np.ndarray) -> None:
    names = (card.classes, None) if card.named else (None, samples.dataset.classes)
    refuse_other_order(verdicts["said"], verdicts["target"], *names)


def better_order(guesses: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray | None:
    """The model's output for each label, if the answers fit that far better than output n for label n."""
    guesses, labels = guesses.astype(np.int64), labels.astype(np.int64)
    pairs, hits = np.unique(labels * count + guesses, return_counts=True)
    order, is_free = np.full(count, -1), np.ones(count, bool)
    # The commonest pairs choose first. One record proves nothing, as some order always fits it.
    likely = [divmod(int(pairs[at]), count) for at in np.argsort(-hits, kind="stable") if hits[at] > 1]
    for label, output in [*likely, *((label, label) for label in range(count))]:
        if order[label] < 0 and is_free[output]:
            order[label], is_free[output] = output, False
    order[order < 0] = np.flatnonzero(is_free)
    moved = order[labels] != labels
    is_right = guesses == order[labels]
    fits = moved & is_right
    is_clear = fits.sum() >= max(_LEAST_FIT * moved.sum(), _LEAST_GAIN * (moved & (guesses == labels)).sum())
    tells_apart = len(np.unique(labels[is_right])) > 1  # A model with one answer for everything fits any one class.
    return order if is_clear and tells_apart and fits.sum() - len(np.unique(labels[fits])) >= _LEAST_EVIDENCE else None


def refuse_other_order(
    guesses: np.ndarray,
    labels: np.ndarray,
    model_classes: Sequence[str] | None,
    data_classes: Sequence[str] | None,
) -> None:
    """Give the names of the side that has them, and None for the other."""
    count = max(len(model_classes or data_classes or ()), int(guesses.max()) + 1, int(labels.max()) + 1)
    if (order := better_order(guesses, labels, count)) is None:
        return
    fit = f"{np.mean(guesses == order[labels.astype(int)]):.0%} right, against {np.mean(guesses == labels):.0%}"
    if model_classes is not None:
        names = ", ".join(model_classes[output] for output in order)
        raise InputError(
            f"The data names no classes, and the model's answers fit its labels far better in the order {names} "
            f'({fit} in the model\'s own order). If that is their order, pass --set "data.classes=[{names}]".'
        )
    known = [*(data_classes or ()), *map(str, range(len(data_classes or ()), count))]
    names = ",".join(known[label] for label in np.argsort(order))
    raise InputError(
        f"The model names no classes, and its answers fit far better if its outputs mean, in order, {names} ({fit} "
        f'in the data\'s own order). If they do, pass --classes "{names}" to `torchcorn pack` for the data, or to '
        "`torchcorn import-tf` for the model."
    )
