"""Stored labels as class numbers or values."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from torchcorn.errors import some_of
from torchcorn.records.layouts.class_names import order_classes
from torchcorn.records.layouts.options import LayoutError, how_to_pass


def numeric_labels(stored: np.ndarray, classes: Sequence[str] | None, where: Callable[[int], str]) -> np.ndarray:
    """int64, or float32 if any is no whole number. `classes` are names that the user gave."""
    for index in np.flatnonzero(~np.isfinite(stored))[:1]:
        raise LayoutError(f"{where(index)}: its label is {stored[index]}.")
    if stored.dtype.kind == "f" and ((stored % 1).any() or np.abs(stored).max() >= 2**63):
        return stored
    labels = stored.astype(np.int64, copy=False)
    if classes is not None:
        for index in np.flatnonzero((labels < 0) | (labels >= len(classes)))[:1]:
            hint = " These labels start at 1, so put a spare name first." if labels.min() == 1 else ""
            raise LayoutError(
                f"{where(index)}: its label is {labels[index]}, but the {len(classes)} classes given "
                f"name only 0 to {len(classes) - 1}.{hint}"
            )
    return labels


def text_labels(
    numbers: np.ndarray, texts: Sequence[bytes], classes: Sequence[str] | None, where: Callable[[int], str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Renumber labels that index `texts` so that they index `classes`, by default the texts in sorted order."""
    names = [text.decode(errors="backslashreplace") for text in texts]
    order = tuple(classes or order_classes(names))
    positions = {name: position for position, name in enumerate(order)}
    for number, name in enumerate(names):
        if not name or re.search("[\0-\x08\x0e-\x1f]", name):
            problem = f"{texts[number][:24]!r} is neither a number nor text. Pass {how_to_pass(label_key='KEY')}"
        elif name not in positions:
            problem = f"{name!r} is not among the classes given: {some_of(order)}"
        else:
            continue
        raise LayoutError(f"{where(int(np.argmax(numbers == number)))}: its label {problem}.")
    return np.array([positions[name] for name in names], np.int64)[numbers], order
