"""A timm network as one layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.errors import InputError, import_extra
from torchcorn.recipe.layers import Backbone
from torchcorn.recipe.shapes import Placed


class TimmBackbone(nn.Module):
    """Takes images from 0 to 1, and applies the normalisation that the backbone was trained with."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, shape: Sequence[int], outputs: int, download: bool) -> None:
        super().__init__()
        timm = import_extra("timm", "pretrained", "A backbone layer")
        if shape[2] not in (1, 3):
            raise InputError(f"A backbone takes grey or RGB images, and these have {shape[2]} channels.")
        if not timm.is_model(name):
            raise InputError(f"timm has no model named {name}. `timm.list_models(pretrained=True)` lists them.")
        try:
            config = timm.models.get_pretrained_cfg(name)
            size = {"img_size": tuple(shape[:2])} if config and config.fixed_input_size else {}
            self.net = timm.create_model(name, pretrained=download, num_classes=outputs, **size)
        except Exception as error:  # timm and its hub client raise many unrelated types.
            raise InputError(f"Could not build or download the backbone {name}: {error}") from error
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(self.net.pretrained_cfg[statistic]).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        # Broadcasting against three means also turns grey into RGB.
        return self.net((x - self.mean) / self.std)


def form(placed: Placed) -> partial[Any] | None:
    if isinstance(layer := placed.layer, Backbone):
        return partial(TimmBackbone, layer.name, placed.input, placed.output[0], download=layer.pretrained)
    return None
