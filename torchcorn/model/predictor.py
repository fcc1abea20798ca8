"""Resizing, normalisation, network and class names in one module. Evaluation, prediction and exports all use it."""

import torch
from torch import Tensor, nn

from torchcorn.model.network import Network
from torchcorn.model.preprocess import FitImages
from torchcorn.runs.card import ModelCard
from torchcorn.runs.checkpoint import Checkpoint


class Predictor(nn.Module):
    """uint8 NCHW pixels to logits (batch, classes), or to values (batch,) in the user's units."""

    classes: list[str]

    def __init__(self, network: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.fit = FitImages(card.shape, card.resize)
        self.network = network
        self.card = card
        self.classes = list(card.classes)
        self.is_regression = card.task == "regression"
        self.value_mean, self.value_std = card.value_mean, card.value_std

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(self.fit(images))
        return outputs[:, 0] * self.value_std + self.value_mean if self.is_regression else outputs


def predictor_from(checkpoint: Checkpoint, weights: str = "ema") -> Predictor:
    """A frozen predictor in evaluation mode, in the precision that the weights were saved in."""
    card = checkpoint.info.card
    with torch.random.fork_rng(devices=[]):  # A backbone draws initial values even though they are replaced.
        network = Network(checkpoint.info.recipe, card.shape, card.outputs, fresh=False)
    network.load_state_dict(checkpoint.chosen(weights), assign=True)
    return Predictor(network, card).eval().requires_grad_(False)
