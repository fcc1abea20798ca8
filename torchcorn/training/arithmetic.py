"""The places where TensorFlow's arithmetic differs from a plain port, each usable in your own loop."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def set_adam_epsilon(optimizer: torch.optim.Optimizer, update: int, epsilon: float = 1e-8) -> None:
    """Make stock Adam's next step TensorFlow's. `update` counts from 1.

    TensorFlow adds epsilon before the bias correction, and torch after it.
    """
    for group in optimizer.param_groups:
        group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** update)


def l2_penalty(weights: Iterable[tuple[Tensor, float]]) -> Tensor | float:
    """The sum of rate * tf.nn.l2_loss(weight), which is half the sum of squares."""
    return sum(rate / 2 * torch.dot(weight.reshape(-1), weight.reshape(-1)) for weight, rate in weights)


class MovingAverage:
    """tf.train.ExponentialMovingAverage: `model` is a copy that starts at the initial weights and trails them.

    Only parameters are averaged. With batch normalisation, measure the copy's statistics before using it, as
    `torch.optim.swa_utils.update_bn` does.
    """

    def __init__(self, model: nn.Module, decay: float, warm_up: bool = True) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.warm_up = decay, warm_up
        self._sources, self._averages = (
            [parameter.detach() for parameter in module.parameters()] for module in (model, self.model)
        )

    def update(self, steps_done: int) -> None:
        """Call before `optimizer.step()`, as TensorFlow 1 reads the weights before the update."""
        decay = min(self.decay, (1 + steps_done) / (10 + steps_done)) if self.warm_up else self.decay
        torch._foreach_lerp_(self._averages, self._sources, 1 - decay)
