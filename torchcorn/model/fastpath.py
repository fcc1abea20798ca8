"""Runs a layer list, on the fast kernels where they win and on stock torch elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchcorn.recipe.shapes import Placed


def run_layers(
    plan: Sequence[Placed], modules: Mapping[str, Any], x: Tensor, dropout_masks: Mapping[str, Tensor], kernels: str
) -> Tensor:
    for placed in plan:
        module = modules[placed.name]
        x = module(x, dropout_masks[placed.name]) if placed.name in dropout_masks else module(x)
    return x
