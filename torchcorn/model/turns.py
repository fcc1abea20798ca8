"""Filters tied in fours, each a quarter turn of the one before: the p4 convolution of Cohen and Welling (2016).

Turning the image then only swaps channels within each four, so the answer after a global pool stays the same, and each
photo teaches all four orientations at once. The layers are ordinary ones. Their weights start tied and get tied
gradients, so checkpoints, exports and kernels need know nothing of it.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchcorn.recipe.layer_rules import Weighted, pair
from torchcorn.recipe.layers import BatchNorm, Conv, Dense
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import Placed


def tied_axes(recipe: Recipe, plan: Sequence[Placed]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each tied parameter, with those of its axes whose channels come in fours: "outputs", "inputs" or both."""
    if not (recipe.model.tie_turns and recipe.augment.turns and plan[0].input[0] == plan[0].input[1]):
        return
    head = [placed.name for placed in plan if isinstance(placed.layer, Weighted)][-1:]
    in_fours: set[str] = set()
    for placed in plan:
        layer, reads_fours = placed.layer, in_fours.issuperset(placed.sources)
        is_square = isinstance(layer, Conv) and layer.groups == 1 and len(set(pair(layer.kernel))) == 1
        if (is_square and placed.name not in head) or (isinstance(layer, BatchNorm) and reads_fours):
            in_fours.add(placed.name)
            for part in sorted(placed.variables.keys() & {"weight", "bias"}):
                has_inputs = is_square and reads_fours and part == "weight"
                yield f"{placed.name}.{part}", ("outputs", "inputs") if has_inputs else ("outputs",)
        elif reads_fours and isinstance(layer, Dense) and len(placed.input) == 1:
            yield f"{placed.name}.weight", ("inputs",)
        elif reads_fours and not placed.variables and placed.output[-1] == placed.input[-1]:
            in_fours.add(placed.name)


def turn_positions(parameter: Tensor, axes: Sequence[str]) -> Tensor:
    """Where each element's partners lie in the flat parameter: a quarter turn on, and half a turn on."""
    turned = torch.arange(parameter.numel(), device=parameter.device).view(parameter.shape)
    for axis in map(("outputs", "inputs").index, axes):
        channels = torch.arange(turned.shape[axis], device=parameter.device)
        fours = channels[: len(channels) // 4 * 4].view(-1, 4)  # A channel that is left over is its own partner.
        fours.copy_(fours.roll(1, 1))
        turned = turned.index_select(axis, channels)
    turned = (turned.rot90(1, (2, 3)) if turned.ndim == 4 else turned).flatten()
    return torch.stack([turned, turned[turned]])


def tie(values: Tensor, positions: Tensor, scale: float = 0.25) -> None:
    """Replace each element with the scaled sum of its four. Summed in pairs, all four get the same bits."""
    flat = values.flatten()
    pairs = flat + flat.index_select(0, positions[1])
    values.copy_((pairs + pairs.index_select(0, positions[0])).mul_(scale).view(values.shape))
