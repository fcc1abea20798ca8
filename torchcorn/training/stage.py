"""One model trained in one folder. A run has one such stage, and with cross-validation one more for each fold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from torchcorn.data.batches import Transform
from torchcorn.model.user_module import ModuleSource
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import Row
from torchcorn.training.job import Job
from torchcorn.training.state import TrainState, restore_state
from torchcorn.training.team import Team

Listener = Callable[[Row], object]


@dataclass(frozen=True)
class Stage:
    job: Job
    run: Run
    # What the caller brings, none of which is stored:
    team: Team
    device: torch.device
    module: ModuleSource | None
    transform: Transform | None
    on_metrics: Listener | None
    # With cross-validation:
    fold: int | None = None  # The one that is left out. None for the run's own model.
    on_begin: Callable[[], object] | None = None  # Called once the run folder may change.
    out_of_fold: np.ndarray | None = None  # What the folds found, which the run's own model is stored with.

    def state_from(self, checkpoint: Checkpoint) -> TrainState:
        return restore_state(checkpoint, self.device, self.module, self.team)
