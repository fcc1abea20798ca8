"""A predictor's outputs on many images."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcorn.data.samples import Samples, batch_size_for
from torchcorn.model.devices import full_float32
from torchcorn.runs.card import ModelCard


def model_outputs(
    predictor: Any, samples: Samples, device: torch.device | str = "cpu", advance: Callable[[int], None] | None = None
) -> np.ndarray:
    """Logits (count, classes) or values (count,) in float64, for every image once."""
    card: ModelCard = predictor.card
    outputs = np.empty((len(samples), card.outputs) if card.task == "classification" else len(samples))
    size = batch_size_for(card.shape)
    for start in range(0, len(samples), size):
        pixels = samples.pixels(slice(start, start + size))
        outputs[start : start + size] = outputs_for(predictor, pixels, device)
        if advance:
            advance(len(pixels))
    return outputs


def outputs_for(predictor: Any, pixels: Tensor, device: torch.device | str = "cpu") -> np.ndarray:
    with torch.no_grad(), full_float32(torch.device(device)):
        return predictor(pixels.to(device)).cpu().double().numpy()


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).log_softmax(-1).numpy()
