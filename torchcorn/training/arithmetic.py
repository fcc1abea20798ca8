"""The places where TensorFlow's arithmetic differs from a plain port, each usable in your own loop."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchcorn.errors import InputError
from torchcorn.model.user_module import copy_of


def set_adam_epsilon(optimizer: torch.optim.Optimizer, update: int, epsilon: float = 1e-8) -> None:
    """Make stock Adam's or AdamW's next step TensorFlow's. `update` counts from 1.

    TensorFlow adds epsilon before the bias correction, and torch after it.
    """
    for group in optimizer.param_groups:
        group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** update)


def l2_penalty(weights: Iterable[tuple[Tensor, float]]) -> Tensor | float:
    """The sum of rate * tf.nn.l2_loss(weight), which is half the sum of squares."""
    return sum(rate / 2 * torch.dot(weight.reshape(-1), weight.reshape(-1)) for weight, rate in weights)


class RMSProp(torch.optim.Optimizer):
    """tf.train.RMSPropOptimizer.

    Unlike torch's, its mean square starts at 1, epsilon is inside the root, and the momentum includes the rate.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        centered: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "decay": decay, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(params, settings | {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, self.state[parameter], group)

    @staticmethod
    def _update(parameter: Tensor, gradient: Tensor, slots: dict[str, Tensor], group: dict[str, Any]) -> None:
        def slot(name: str, start: float) -> Tensor:
            if name not in slots:
                slots[name] = torch.full_like(parameter, start)
            return slots[name]

        if group["weight_decay"]:
            gradient = gradient.add(parameter, alpha=group["weight_decay"])
        variance = slot("square_avg", 1).lerp_(gradient.square(), 1 - group["decay"])
        if group["centered"]:
            variance = variance - slot("grad_avg", 0).lerp_(gradient, 1 - group["decay"]).square()
        movement = slot("momentum_buffer", 0).mul_(group["momentum"])
        parameter.sub_(movement.addcdiv_(gradient, (variance + group["epsilon"]).sqrt_(), value=group["lr"]))


class MovingAverage:
    """tf.train.ExponentialMovingAverage: `model` is a copy that starts at the initial weights and trails them.

    It follows a model that is moved, converted or given new parameters. Only parameters are averaged; batch
    normalisation's statistics are copied. At a high rate, measure them afresh with `torch.optim.swa_utils.update_bn`.
    """

    def __init__(self, model: nn.Module, decay: float, warm_up: bool = True) -> None:
        self.model = copy_of(model).eval().requires_grad_(False)
        self.decay, self.warm_up = decay, warm_up
        self._source = model
        self._norms = [name for name, module in model.named_modules() if getattr(module, "track_running_stats", False)]

    def update(self, steps_done: int) -> None:
        """Call before `optimizer.step()`, as TensorFlow 1 reads the weights before the update."""
        decay = min(self.decay, (1 + steps_done) / (10 + steps_done)) if self.warm_up else self.decay
        sources, averages = _fractional_parameters(self._source), _fractional_parameters(self.model)
        if _forms(sources) != _forms(averages):
            self._follow(sources, averages)
        get_ema_multi_avg_fn(decay)(averages, sources, None)
        for name in self._norms:
            own, followed = self.model.get_submodule(name), self._source.get_submodule(name)
            for statistic in ("running_mean", "running_var"):
                getattr(own, statistic).copy_(getattr(followed, statistic))

    def _follow(self, sources: list[Tensor], averages: list[Tensor]) -> None:
        if [source.shape for source in sources] != [average.shape for average in averages]:
            raise InputError("The model's parameters have changed in number or shape. Make a new MovingAverage.")
        pairs = zip([*averages, *self.model.buffers()], [*sources, *self._source.buffers()], strict=True)
        for own, followed in pairs:
            own.data = own.data.to(followed)


def _fractional_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.is_floating_point() or parameter.is_complex()]


def _forms(tensors: list[Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
