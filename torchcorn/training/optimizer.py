"""Optimizers and stock schedulers from a recipe."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, StepLR

from torchcorn.recipe.settings import Optimizer, Schedule
from torchcorn.training.arithmetic import RMSProp

# The Newton-Schulz iteration of the Muon optimizer: each singular value s becomes a * s + b * s**3 + c * s**5.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ROUNDS = 5
_EPSILON = 1e-7


class LeanSGD(torch.optim.SGD):
    """Stock SGD's fused kernel without its hooks and sorting of tensors, a fifth of a small network's step.

    Call `step` under `torch.no_grad()`.
    """

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                torch._fused_sgd_(
                    parameters,
                    [parameter.grad for parameter in parameters],
                    [self._momentum_buffer(parameter) for parameter in parameters] if group["momentum"] else [],
                    **{
                        key: group[key]
                        for key in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
                    },
                    is_first_step=False,
                )

    step.hooked = True  # type: ignore[attr-defined]  # torch adds its hooks to any `step` without this mark.

    def _momentum_buffer(self, parameter: Tensor) -> Tensor:
        slots = self.state[parameter]
        if "momentum_buffer" not in slots:
            slots["momentum_buffer"] = torch.zeros_like(parameter)
        return slots["momentum_buffer"]


def l2_rates(network: nn.Module, settings: Optimizer) -> dict[Tensor, float]:
    """Each penalised weight's rate: its layer's, and `weight_decay` for the optimizers that do not decouple it."""
    layers = getattr(network, "l2_weights", list)
    rates: dict[Tensor, float] = dict(layers())
    if settings.weight_decay and settings.type != "adamw":
        trained = (parameter for parameter in network.parameters() if parameter.requires_grad)
        rates |= {parameter: rates.get(parameter, 0.0) + settings.weight_decay for parameter in trained}
    return rates


def make_optimizer(network: nn.Module, settings: Optimizer, rates: Mapping[Tensor, float]) -> torch.optim.Optimizer:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    rate, betas = settings.learning_rate, (settings.beta1, settings.beta2)
    is_real = not any(parameter.is_complex() for parameter in trained)
    if settings.type == "adamw":  # Its `weight_decay` is no L2, so the step adds that to the gradients.
        return torch.optim.AdamW(trained, rate, betas, weight_decay=settings.weight_decay, fused=is_real)
    # The gradient of rate * sum(w**2) / 2 is rate * w, which is what `weight_decay` adds, at no extra pass.
    by_rate = defaultdict(list)
    for parameter in trained:
        by_rate[rates.get(parameter, 0.0)].append(parameter)
    groups = [{"params": parameters, "weight_decay": l2} for l2, parameters in by_rate.items()]
    if settings.type == "adam":
        return torch.optim.Adam(groups, rate, betas, fused=is_real)
    if settings.type == "rmsprop":
        return RMSProp(groups, rate, settings.decay, settings.momentum, settings.epsilon, settings.centered)
    nesterov = settings.nesterov and settings.momentum > 0
    return (LeanSGD if is_real else torch.optim.SGD)(groups, rate, settings.momentum, nesterov=nesterov)


def orthogonalise_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace the gradient of each bank of 2D filters, taken as a matrix with a row for each filter.

    Neighbouring pixels and colours are nearly alike, so one direction fills a filter's gradient, and edges and texture
    are learnt slowly. Bringing the gradient's singular values near 1 lets all directions learn at one pace.
    """
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.ndim == 4 and gradient.is_floating_point():
            gradient.copy_(_orthogonalised(gradient.flatten(1)).view(gradient.shape))


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T  # The same result from smaller products.
    matrix = matrix / (matrix.norm() + _EPSILON)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), matrix, beta=_A)
    return matrix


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
    """A scheduler that stands at `steps_done`. It works out that rate itself, so it is an unbroken run's to the bit."""
    period = int(schedule.decay_every)
    scheduler: LRScheduler
    # StepLR is silently wrong for fractional periods, and knows no warm-up or cosine.
    if period == schedule.decay_every and not schedule.warmup_steps and schedule.cosine_to is None:
        scheduler = StepLR(optimizer, period, schedule.decay)
        changes = range(period, steps_done + 1 if schedule.decay < 1 else 0, period)  # It multiplies as it goes.
    else:
        scheduler, changes = LambdaLR(optimizer, partial(rate_factor, schedule)), range(steps_done, steps_done + 1)
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
        for step in changes:
            scheduler.last_epoch = step - 1
            scheduler.step()
    scheduler.last_epoch = steps_done
    return scheduler
