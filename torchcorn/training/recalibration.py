"""Batch-norm statistics for the averaged weights.

The running statistics describe the trained weights, and their average does not describe the averaged ones: at a high
learning rate, the averaged network's activations are much smaller. So they are measured afresh before each use.
"""

import math

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from torchcorn.data.batches import Batches
from torchcorn.data.samples import Samples
from torchcorn.model.preprocess import normalise
from torchcorn.training.state import TrainState

_IMAGES = 1024


def recalibrate_average(state: TrainState, train: Samples) -> None:
    """A function of the averaged weights and the data alone, so it changes neither training nor a resume."""
    if state.average is None:
        return
    network, recipe = state.average.model, state.info.recipe
    norms = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        return
    samples = train.spread(_IMAGES)
    batches = Batches(samples, recipe, state.network.plan, device=state.device)
    with torch.no_grad():
        for index, batch in enumerate(batches.between(0, math.ceil(len(samples) / recipe.train.batch_size))):
            for norm in norms:
                norm.train().momentum = 1 / (index + 1)  # Which makes the running value the mean over all batches.
            network(normalise(batch.pixels, recipe.input, state.dtype))
    network.eval()
