"""What a model said of each image and of its sample: all that a score needs, in a few numbers whatever the classes."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from torchcorn.data.samples import Samples
from torchcorn.evaluation.outputs import log_probabilities, model_outputs
from torchcorn.runs.card import ModelCard

# `said` is a value or a class number, and `sample_said` the same for the mean over the sample's shots.
# `loss` is the true class's negative log probability, and `confidence` the probability of the class that was said.
VERDICT = np.dtype(
    [(name, "<i8") for name in ("record", "unit", "lot")]
    + [(name, "<f8") for name in ("target", "said", "sample_said", "loss", "confidence")]
)
_OUTPUTS_AT_ONCE = 2**22


def model_verdicts(
    predictor: Any, samples: Samples, device: torch.device | str = "cpu", advance: Callable[[int], None] | None = None
) -> np.ndarray:
    """A VERDICT for each image. They go through the model by whole samples, so few logits are held at a time."""
    order = np.argsort(samples.units, kind="stable")
    units, step = samples.units[order], max(1, _OUTPUTS_AT_ONCE // predictor.card.outputs)
    edges = np.unique(np.r_[np.searchsorted(units, units[::step]), len(units)])
    verdicts = np.zeros(len(samples), VERDICT)
    for start, end in pairwise(edges.tolist()):
        part = samples.subset(order[start:end])
        outputs = model_outputs(predictor, part, device, advance)
        verdicts[order[start:end]] = judge(predictor.card, outputs, part.targets, part)
    return verdicts


def judge(card: ModelCard, outputs: np.ndarray, targets: np.ndarray, samples: Samples | None = None) -> np.ndarray:
    """Without `samples`, each image is taken as a sample of its own."""
    verdicts, rows = np.zeros(len(targets), VERDICT), np.arange(len(targets))
    places = (rows, rows, rows) if samples is None else (samples.records, samples.units, samples.lots)
    verdicts["record"], verdicts["unit"], verdicts["lot"] = places
    verdicts["target"] = targets
    members = np.unique(verdicts["unit"], return_inverse=True)[1]
    if card.task == "regression":
        verdicts["said"] = outputs
        verdicts["sample_said"] = (np.bincount(members, outputs) / np.bincount(members))[members]
        return verdicts
    logs = log_probabilities(outputs)
    verdicts["said"], verdicts["loss"] = outputs.argmax(1), -logs[rows, targets]
    chances = torch.from_numpy(logs).exp_()
    verdicts["confidence"] = chances.amax(1).numpy()
    sums = torch.zeros_like(chances[: members.max() + 1]).index_add_(0, torch.from_numpy(members), chances)
    verdicts["sample_said"] = sums.argmax(1).numpy()[members]
    return verdicts


def one_for_each_sample(verdicts: np.ndarray) -> np.ndarray:
    return verdicts[np.unique(verdicts["unit"], return_index=True)[1]]
