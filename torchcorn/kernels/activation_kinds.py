"""The activations that kernels apply to a result while it is in a register."""

from enum import IntEnum

import torch
from torch.nn import functional


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU6 = 2
    HARDSWISH = 3
    SILU = 4

    def stock(self, values: torch.Tensor) -> torch.Tensor:
        return getattr(functional, self.name.lower())(values) if self else values
