"""Buffers for the averaged weights.

The running statistics describe the trained weights, and their average does not describe the averaged ones: at a high
learning rate, the averaged network's activations are much smaller. So they are measured afresh before each use.
"""

import math

import torch

from torchcorn.data.batches import Batches, Transform
from torchcorn.data.samples import Samples
from torchcorn.model.parts import learning_norms
from torchcorn.model.pixels import normalise
from torchcorn.training.state import TrainState
from torchcorn.training.step import seeded

_IMAGES = 1024


@torch.no_grad()
def recalibrate_average(state: TrainState, train: Samples, transform: Transform | None = None) -> None:
    """A function of the weights and the data alone, so it changes neither training nor a resume."""
    if state.average is None:
        return
    network, recipe = state.average.model, state.info.recipe
    for name, buffer in state.network.named_buffers():
        owner, _, key = name.rpartition(".")
        setattr(network.get_submodule(owner), key, buffer.clone())
    norms = [network.get_submodule(name) for name in learning_norms(state.network)]
    if not norms:
        return
    samples = train.spread(_IMAGES)
    # Gains and zooms move the statistics so much that one look at each of a few images would bias the answers.
    looks = _IMAGES if recipe.augment.gain or recipe.augment.zoom else len(samples)
    batches = Batches(samples, state.info, device=state.device, transform=transform)
    try:
        with seeded(state):
            for index, batch in enumerate(batches.between(0, math.ceil(looks / recipe.train.batch_size))):
                for norm in norms:
                    # Which makes the running value the mean over all batches.
                    norm.train().momentum = 1 / (index + 1)  # type: ignore[assignment]
                network(normalise(batch.pixels, recipe.input, state.dtype))
    finally:
        network.eval()
