"""One update, with no I/O."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.data.batches import Batch
from torchcorn.data.randomness import Stream, generator
from torchcorn.model.preprocess import normalise
from torchcorn.training.arithmetic import l2_penalty, set_adam_epsilon
from torchcorn.training.state import TrainState
from torchcorn.training.team import ALONE, Team


def train_step(state: TrainState, batch: Batch, team: Team = ALONE) -> Tensor:
    """Advance `state` by one update. Returns the loss before it, L2 included, over the whole global batch."""
    recipe = state.info.recipe
    with _surroundings(state, team):
        outputs = state.network(normalise(batch.pixels, recipe.input, state.dtype), batch.dropout_masks)
    loss = data_loss(state, outputs.to(state.dtype), batch)
    loss.backward()
    with torch.no_grad():
        loss = team.combine(state.network, loss.detach(), outputs.shape[0] / batch.global_size)
        if penalised := state.network.l2_weights():
            loss += l2_penalty(penalised)
        apply_gradients(state)
    return loss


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


def apply_gradients(state: TrainState) -> None:
    settings = state.info.recipe.optimizer
    if state.average:
        state.average.update(state.step)
    if settings.type == "adam":
        state.adam_updates += 1
        set_adam_epsilon(state.optimizer, state.adam_updates, settings.epsilon)
    state.optimizer.step()
    state.scheduler.step()
    for group in state.optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    state.step += 1


def _surroundings(state: TrainState, team: Team) -> AbstractContextManager[object]:
    recipe = state.info.recipe
    is_plain = recipe.train.precision != "bfloat16" and not recipe.model.has_backbone
    return nullcontext() if is_plain else _autocast_and_seed(state, team)


@contextmanager
def _autocast_and_seed(state: TrainState, team: Team) -> Iterator[None]:
    settings, device = state.info.recipe.train, state.device
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16"))
        # A backbone's own dropout draws from torch's generator, which must follow the step for a resume to be exact.
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        seed = int(generator(settings.seed, Stream.MODULE, state.step).integers(2**62)) + team.rank
        (torch.default_generator if device.type == "cpu" else getattr(torch, device.type)).manual_seed(seed)
        yield
