"""Everything that changes during training, and its way to and from a checkpoint."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from torchcorn.data.batches import Batches, Transform
from torchcorn.data.samples import Samples
from torchcorn.kernels.accelerate import accelerate
from torchcorn.model.parts import MaskedDropout, start_training
from torchcorn.model.predictor import Predictor
from torchcorn.model.user_module import ModuleSource, blank_images, make_network, restored_network, unsaved_buffers
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.course import Course
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.optimizer import l2_rates, make_optimizer, make_scheduler
from torchcorn.training.team import ALONE, Team

CPU = torch.device("cpu")


@dataclass
class TrainState:
    info: RunInfo
    network: nn.Module
    joined: nn.Module  # The same network, which also sums its gradients over the ranks.
    dropout: MaskedDropout | None  # None for a user's module, whose dropout draws from torch's generator.
    penalties: dict[Tensor, float]  # L2 rates.
    ties: list[tuple[Tensor, Tensor]]  # Of `model.tie_turns`.
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler
    average: MovingAverage | None
    dtype: torch.dtype
    device: torch.device
    step: int
    adam_updates: int  # Differs from `step` only where an imported checkpoint's Adam started later.
    course: Course
    settled_step: int = -1  # The step at which the averaged weights' buffers were last measured.

    @property
    def is_last(self) -> bool:
        return self.course.ends_at(self.step, self.info.recipe)

    @property
    def is_best(self) -> bool:
        """With `train.patience`, whether this step has just become the run's model."""
        return self.course.served_step == self.step

    @property
    def predictor(self) -> Predictor:
        """On the averaged weights, where the recipe keeps any. It shares them, and does not copy."""
        return Predictor(self.average.model if self.average else self.network, self.info)

    def slots(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": value
            for name, parameter in self.network.named_parameters()
            for slot, value in self.optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def checkpoint(self) -> Checkpoint:
        weights, averages = self.network.state_dict(), self.average.model.state_dict() if self.average else {}
        course = replace(self.course, adam_updates=self.adam_updates)
        return Checkpoint(self.step, self.info, weights, averages, self.slots(), unsaved_buffers(self.network), course)


def initial_checkpoint(info: RunInfo, module: ModuleSource | None = None) -> Checkpoint:
    """Step 0, with initial values that depend on the recipe's seed alone, or those of the user's own instance."""
    return Checkpoint(0, info, make_network(info, module).state_dict())


def restore_state(
    checkpoint: Checkpoint, device: torch.device = CPU, module: ModuleSource | None = None, team: Team = ALONE
) -> TrainState:
    """New and resumed runs both start here, so that they cannot differ."""
    info, recipe = checkpoint.info, checkpoint.info.recipe
    dtype = getattr(torch, recipe.train.weight_type)
    network = restored_network(checkpoint, "raw", module).to(device)
    start_training(network, recipe.model.freeze)
    average = None
    if recipe.average.decay:
        average = MovingAverage(network, recipe.average.decay, recipe.average.warm_up)
        average.model.load_state_dict(checkpoint.chosen("ema"))
        average.model = accelerate(average.model, recipe.train.kernels)
    dropout = MaskedDropout(network, blank_images(info, device=device)) if module is None else None
    network = accelerate(network, recipe.train.kernels)
    penalties = l2_rates(network, recipe.optimizer)
    optimizer = make_optimizer(network, recipe.optimizer, penalties)
    counted = _restore_slots(optimizer, network, checkpoint.optimizer)
    return TrainState(
        info=info,
        network=network,
        joined=team.join(network, device),
        dropout=dropout,
        penalties=penalties,
        ties=getattr(network, "turn_ties", list)(),
        optimizer=optimizer,
        scheduler=make_scheduler(optimizer, recipe.schedule, checkpoint.step),
        average=average,
        dtype=dtype,
        device=device,
        step=checkpoint.step,
        adam_updates=counted and (checkpoint.course.adam_updates or counted),
        course=checkpoint.course,
    )


def batches_for(state: TrainState, samples: Samples, team: Team = ALONE, transform: Transform | None = None) -> Batches:
    dropouts, share = state.dropout.wanted if state.dropout else {}, team.share(state.info.recipe.train.batch_size)
    return Batches(samples, state.info, dropouts, share, state.device, transform)


def _restore_slots(optimizer: torch.optim.Optimizer, network: nn.Module, slots: dict[str, Tensor]) -> int:
    """Fill the optimizer's state, and return the most updates that Adam has made to any parameter."""
    parameters = dict(network.named_parameters())
    updates = 0
    for key, value in slots.items():
        name, _, slot = key.rpartition("/")
        if not (parameter := parameters[name]).requires_grad:
            continue
        if slot == "step":
            updates = max(updates, int(value))
            optimizer.state[parameter][slot] = value.to(parameter.device, torch.float32, copy=True)
        else:
            # Fused optimizers walk raw memory, so a slot must be laid out like its parameter.
            optimizer.state[parameter][slot] = torch.empty_like(parameter).copy_(value)
    return updates
