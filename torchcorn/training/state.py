"""Everything that changes during training, and its way to and from a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchcorn.model.network import Network
from torchcorn.model.predictor import Predictor
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.optimizer import make_optimizer, make_scheduler

CPU = torch.device("cpu")


@dataclass
class TrainState:
    info: RunInfo
    network: Network
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler
    average: MovingAverage | None
    dtype: torch.dtype
    device: torch.device
    step: int
    adam_updates: int  # Differs from `step` only where an imported checkpoint's Adam started later.

    @property
    def predictor(self) -> Predictor:
        """On the averaged weights, where the recipe keeps any. It shares them, and does not copy."""
        return Predictor(self.average.model if self.average else self.network, self.info.card)

    def checkpoint(self) -> Checkpoint:
        slots = {
            f"{name}/{slot}": value
            for name, parameter in self.network.named_parameters()
            for slot, value in self.optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        averages = self.average.model.state_dict() if self.average else {}
        return Checkpoint(self.step, self.info, self.network.state_dict(), averages, slots)


def initial_checkpoint(info: RunInfo) -> Checkpoint:
    """Step 0, with initial values that depend on the recipe's seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(info.recipe.train.seed)
        network = Network(info.recipe, info.card.shape, info.card.outputs)
    return Checkpoint(0, info, network.state_dict())


def restore_state(checkpoint: Checkpoint, device: torch.device = CPU) -> TrainState:
    """New and resumed runs both start here, so that they cannot differ."""
    recipe, card = checkpoint.info.recipe, checkpoint.info.card
    dtype = getattr(torch, recipe.train.weight_type)
    with torch.random.fork_rng(devices=[]):
        network = Network(recipe, card.shape, card.outputs, fresh=False).to(device, dtype)
    network.load_state_dict(checkpoint.weights)
    average = None
    if recipe.average.decay:
        average = MovingAverage(network, recipe.average.decay, recipe.average.warm_up)
        average.model.load_state_dict(checkpoint.chosen("ema"))
    optimizer = make_optimizer(network, recipe.optimizer)
    adam_updates = _restore_slots(optimizer, network, checkpoint.optimizer)
    scheduler = make_scheduler(optimizer, recipe.schedule, checkpoint.step)
    return TrainState(
        checkpoint.info, network, optimizer, scheduler, average, dtype, device, checkpoint.step, adam_updates
    )


def _restore_slots(optimizer: torch.optim.Optimizer, network: Network, slots: dict[str, Tensor]) -> int:
    """Fill the optimizer's state, and return how many updates Adam has made."""
    parameters = dict(network.named_parameters())
    updates = 0
    for key, value in slots.items():
        name, _, slot = key.rpartition("/")
        parameter = parameters[name]
        if slot == "step":
            updates = int(value)
            optimizer.state[parameter][slot] = value.to(parameter.device, torch.float32, copy=True)
        else:
            # Fused optimizers walk raw memory, so a slot must be laid out like its parameter.
            optimizer.state[parameter][slot] = torch.empty_like(parameter).copy_(value)
    return updates
