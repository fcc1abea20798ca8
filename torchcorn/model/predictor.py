"""Resizing, normalisation, network and class names in one module. Evaluation, prediction and exports all use it."""

import torch
from torch import Tensor, nn

from torchcorn.kernels.accelerate import accelerate
from torchcorn.model.pixels import centre_crop, to_range
from torchcorn.model.resizing import FitImages
from torchcorn.model.user_module import ModuleSource, trained_network
from torchcorn.recipe.layer_rules import pair
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint


class Predictor(nn.Module):
    """uint8 NCHW pixels to logits (batch, classes), or to values in the user's units: (batch,), or (batch, n).

    `network` takes normalised floats. It is held as it is given: not copied, frozen or put in another mode.
    """

    classes: list[str]
    weight_like: Tensor

    def __init__(self, network: nn.Module, info: RunInfo) -> None:
        super().__init__()
        card, settings = info.card, info.recipe.input
        self.fit: nn.Module = FitImages(card.shape, card.resize.fit, card.resize.filter)
        self.network = network
        self.card, self.classes = card, list(card.classes)
        self.crop, self.span, self.standardised = pair(settings.crop or 0), settings.range, settings.standardise
        self.is_regression, self.value_count = card.task == "regression", card.value_count
        self.value_mean, self.value_std = card.value_mean, info.value_scale
        weight_type = getattr(torch, info.recipe.train.weight_type)
        self.register_buffer("weight_like", torch.zeros((), dtype=weight_type), persistent=False)  # Follows `to`.

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.fit(images)
        if self.crop[0] > 0:
            pixels = centre_crop(pixels, self.crop[0], self.crop[1])
        x = to_range(pixels, self.span[0], self.span[1], self.standardised, self.weight_like.dtype)
        outputs = self.network(x)
        if not self.is_regression:
            return outputs
        return (outputs[:, 0] if self.value_count == 1 else outputs) * self.value_std + self.value_mean


def predictor_from(
    checkpoint: Checkpoint, weights: str = "ema", module: ModuleSource | None = None, kernels: str | None = None
) -> Predictor:
    """A frozen predictor in evaluation mode, in the weights' precision, on the recipe's kernels unless given others."""
    network = accelerate(trained_network(checkpoint, weights, module), kernels or checkpoint.info.recipe.train.kernels)
    return Predictor(network, checkpoint.info).eval()
