"""`predict`: an answer for each photo."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcorn.errors import InputError
from torchcorn.evaluation.outputs import batch_size_for, log_probabilities
from torchcorn.exporting.loading import OpenModel, open_model
from torchcorn.records.photos import load_photos, photo_files
from torchcorn.terminal import progress

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def predict(
    model: PathLike,
    photos: PathLike | Iterable[PathLike],
    weights: str = "ema",
    device: str = "cpu",
    skip_bad: bool = False,
) -> list[dict[str, Any]]:
    """One row a photo: `file`, with `class` and `confidence` or with `value`. `model` is a run or an export."""
    paths = list(_find_photos([photos] if isinstance(photos, str | os.PathLike) else photos))
    opened = open_model(model, weights, device)
    loaded = zip(paths, load_photos(paths, opened.info.card.resize), strict=True)
    rows, problems = [], []
    with progress("Predicting", len(paths)) as advance:
        while batch := list(islice(loaded, batch_size_for(opened.info.card.shape))):
            problems += [str(pixels) for _, pixels in batch if isinstance(pixels, InputError)]
            good = [(path, pixels) for path, pixels in batch if not isinstance(pixels, InputError)]
            if good and (skip_bad or not problems):
                answers = _answers(opened, np.stack([pixels for _, pixels in good]))
                rows += [{"file": str(path), **answer} for (path, _), answer in zip(good, answers, strict=True)]
            advance(len(batch))
    if problems:
        listed = f"{len(problems):,} of {len(paths):,} photos cannot be read:\n  " + "\n  ".join(problems)
        if not skip_bad or not rows:
            raise InputError(listed if skip_bad else f"{listed}\nPass --skip-bad to go on without them.")
        logger.warning("%s", listed)
    return rows


def _find_photos(sources: Iterable[PathLike]) -> Iterator[Path]:
    for source in sources:
        # Windows shells leave patterns to the program.
        matches = [source] if Path(source).exists() else sorted(glob.glob(str(source)))  # noqa: PTH207
        if not matches:
            raise InputError(f"{source} does not exist.")
        found = [photo for path in map(Path, matches) for photo in (photo_files(path) if path.is_dir() else [path])]
        if not found:
            raise InputError(f"{source} holds no photos.")
        yield from found


def _answers(model: OpenModel, pixels: np.ndarray) -> list[dict[str, Any]]:
    with torch.no_grad():
        outputs = model.predictor(torch.from_numpy(pixels).permute(0, 3, 1, 2).to(model.device)).cpu().double().numpy()
    card = model.info.card
    if card.task == "regression":
        return [{"value" if card.value_count == 1 else "values": value} for value in outputs.tolist()]
    return [
        {"class": card.classes[row.argmax()], "confidence": float(row.max())}
        for row in np.exp(log_probabilities(outputs))
    ]
