"""Stock optimizers and schedulers from a recipe."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, StepLR

from torchcorn.model.network import Network
from torchcorn.recipe.settings import Optimizer, Schedule


class LeanSGD(torch.optim.SGD):
    """Stock SGD's fused kernel without its hooks and sorting of tensors, a fifth of a small network's step.

    Call `step` under `torch.no_grad()`.
    """

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            torch._fused_sgd_(
                parameters,
                [parameter.grad for parameter in parameters],
                [self._momentum_buffer(parameter) for parameter in parameters] if group["momentum"] else [],
                **{key: group[key] for key in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")},
                is_first_step=False,
            )

    step.hooked = True  # type: ignore[attr-defined]  # torch adds its hooks to any `step` without this mark.

    def _momentum_buffer(self, parameter: torch.Tensor) -> torch.Tensor:
        slots = self.state[parameter]
        if "momentum_buffer" not in slots:
            slots["momentum_buffer"] = torch.zeros_like(parameter)
        return slots["momentum_buffer"]


def make_optimizer(network: Network, settings: Optimizer) -> torch.optim.Optimizer:
    # The gradient of rate * sum(w**2) / 2 is rate * w, which is what `weight_decay` adds, at no extra pass.
    rates = dict(network.l2_weights())
    by_rate = defaultdict(list)
    for parameter in network.parameters():
        by_rate[rates.get(parameter, 0.0)].append(parameter)
    groups = [{"params": parameters, "weight_decay": rate} for rate, parameters in by_rate.items()]
    if settings.type == "adam":
        return torch.optim.Adam(groups, settings.learning_rate, (settings.beta1, settings.beta2), fused=True)
    nesterov = settings.nesterov and settings.momentum > 0
    return LeanSGD(groups, settings.learning_rate, settings.momentum, nesterov=nesterov)


def rate_factor(schedule: Schedule, steps_done: int) -> float:
    """What the learning rate is multiplied by for the next update."""
    factor = schedule.decay ** math.floor(steps_done / schedule.decay_every)
    if steps_done < schedule.warmup_steps:
        return factor * (steps_done + 1) / schedule.warmup_steps
    if schedule.cosine_to is not None:
        elapsed = min(1, (steps_done - schedule.warmup_steps) / max(1, schedule.steps - schedule.warmup_steps))
        factor *= schedule.cosine_to + (1 - schedule.cosine_to) * (1 + math.cos(math.pi * elapsed)) / 2
    return factor


def make_scheduler(optimizer: torch.optim.Optimizer, schedule: Schedule, steps_done: int) -> LRScheduler:
    """A scheduler that stands at `steps_done`, with the very rate that an unbroken run has there."""
    period = int(schedule.decay_every)
    scheduler: LRScheduler
    # StepLR is silently wrong for fractional periods, and knows no warm-up or cosine.
    if period == schedule.decay_every and not schedule.warmup_steps and schedule.cosine_to is None:
        scheduler = StepLR(optimizer, period, schedule.decay)
        for group in optimizer.param_groups:
            # StepLR multiplies as it goes, which rounds differently from a power.
            for _ in range(steps_done // period if schedule.decay < 1 else 0):
                group["lr"] *= schedule.decay
    else:
        scheduler = LambdaLR(optimizer, partial(rate_factor, schedule))
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate_factor(schedule, steps_done)
    scheduler.last_epoch = steps_done
    return scheduler
