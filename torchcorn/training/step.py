"""One update, with no I/O."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.data.batches import Batch
from torchcorn.data.randomness import Stream, borrowed_generators, generator
from torchcorn.model.pixels import normalise
from torchcorn.model.turns import tie
from torchcorn.model.user_module import require_shape
from torchcorn.training.arithmetic import l2_penalty, set_adam_epsilon
from torchcorn.training.optimizer import orthogonalise_gradients
from torchcorn.training.state import TrainState
from torchcorn.training.team import ALONE, Team


def train_step(state: TrainState, batch: Batch, team: Team = ALONE) -> Tensor:
    """Advance `state` by one update. Returns the loss before it, L2 included, over the whole global batch."""
    loss = compute_gradients(state, batch, team)
    apply_gradients(state)
    return loss


def compute_gradients(state: TrainState, batch: Batch, team: Team = ALONE) -> Tensor:
    """Return the loss, and leave the gradient of its data part in each parameter's `grad`."""
    if state.dropout:
        state.dropout.give(batch.dropout_masks)
    with _surroundings(state, team):
        outputs = state.joined(normalise(batch.pixels, state.info.recipe.input, state.dtype))
    if state.dropout:
        state.dropout.give({})
    require_shape(outputs, len(batch.pixels), state.info)
    loss = data_loss(state, outputs.to(state.dtype), batch)
    (loss if team.size == 1 else loss * team.size).backward()  # The ranks' gradients are averaged.
    with torch.no_grad():
        loss = team.combine(state.network, loss.detach(), outputs.shape[0] / batch.global_size)
        return loss + l2_penalty(state.penalties.items()) if state.penalties else loss


def data_loss(state: TrainState, outputs: Tensor, batch: Batch) -> Tensor:
    """This rank's part of the loss: the parts of all ranks add up to the global batch's."""
    settings, card = state.info.recipe.loss, state.info.card
    divisor = batch.global_size if settings.reduction == "mean" else 1
    if card.task == "regression":
        errors = outputs[:, 0] - (batch.targets - card.value_mean) / card.value_std
        return (errors.square() if settings.error == "squared" else errors.abs()).sum() / divisor
    cross_entropy = partial(functional.cross_entropy, outputs, batch.targets, label_smoothing=settings.label_smoothing)
    if batch.weights is not None:
        return (cross_entropy(reduction="none") * batch.weights).sum() / divisor
    if batch.global_size == outputs.shape[0]:  # One operation fewer, which a small network feels.
        return cross_entropy(reduction=settings.reduction)
    return cross_entropy(reduction="sum") / divisor


@torch.no_grad()
def apply_gradients(state: TrainState) -> None:
    settings = state.info.recipe.optimizer
    if state.average:
        state.average.update(state.step)
    for parameter, positions in state.ties:
        if parameter.grad is not None:
            tie(parameter.grad, positions)
    if settings.orthogonalise:
        orthogonalise_gradients(state.network.parameters())
    if settings.type in ("adam", "adamw"):
        state.adam_updates += 1
        set_adam_epsilon(state.optimizer, state.adam_updates, settings.epsilon)
    if settings.type == "adamw":
        for weight, rate in state.penalties.items():
            if weight.grad is not None:
                weight.grad.add_(weight, alpha=rate)
    state.optimizer.step()
    state.scheduler.step()
    for group in state.optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    state.step += 1


@contextmanager
def seeded(state: TrainState, rank: int = 0) -> Iterator[None]:
    """A user's module or a backbone draws from the global generators, which must follow the step for a resume."""
    with borrowed_generators(state.device) as reseed:
        reseed(int(generator(state.info.recipe.train.seed, Stream.MODULE, state.step).integers(2**62)) + rank)
        yield


@contextmanager
def _surroundings(state: TrainState, team: Team) -> Iterator[None]:
    recipe = state.info.recipe
    is_bfloat16 = recipe.train.precision == "bfloat16"
    if state.dropout and not (is_bfloat16 or recipe.model.has_backbone):
        yield  # A recipe's own layers draw nothing, and a small network would feel the seeding.
        return
    with torch.autocast(state.device.type, torch.bfloat16, enabled=is_bfloat16), seeded(state, team.rank):
        yield
