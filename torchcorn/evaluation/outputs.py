"""A predictor's outputs on many images."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcorn.data.samples import Samples
from torchcorn.runs.card import ModelCard

_PIXELS_PER_BATCH = 2**19


def batch_size_for(shape: tuple[int, ...]) -> int:
    """As many images as keep activations to a few hundred megabytes: 32 at 128x128."""
    return max(1, min(1000, _PIXELS_PER_BATCH // math.prod(shape[:2])))


def model_outputs(
    predictor: Any, samples: Samples, device: torch.device | str = "cpu", advance: Callable[[int], None] | None = None
) -> np.ndarray:
    """Logits (count, classes) or values (count,) or (count, values) in float64, for every sample once."""
    card: ModelCard = predictor.card
    is_one_value = card.task == "regression" and card.value_count == 1
    outputs = np.empty(len(samples) if is_one_value else (len(samples), card.outputs))
    size = batch_size_for(card.shape)
    with torch.no_grad():
        for start in range(0, len(samples), size):
            pixels = samples.pixels(slice(start, start + size))
            outputs[start : start + size] = predictor(pixels.to(device)).cpu().numpy()
            if advance:
                advance(len(pixels))
    return outputs


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).log_softmax(-1).numpy()
