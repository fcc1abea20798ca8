"""The recipe's layer list as an ordinary nn.Module."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchcorn.model.fastpath import run_layers
from torchcorn.model.layers import initialise, make_module
from torchcorn.model.preprocess import centre_crop, normalise
from torchcorn.recipe.layers import Weighted
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import place_layers


class Network(nn.Module):
    """Children are named conv1, relu1, max_pool1, dense1 and so on, in the order of `plan`.

    uint8 NCHW pixels get the recipe's crop and normalisation first. Floats go to the first layer as they are.
    With `fresh=False` the weights are left unset, for a state_dict to fill.
    """

    def __init__(self, recipe: Recipe, image_shape: Sequence[int], outputs: int, fresh: bool = True) -> None:
        super().__init__()
        self.plan = place_layers(recipe, image_shape, outputs)
        self.input = recipe.input
        self.kernels: str = recipe.train.kernels
        for placed in self.plan:
            self.add_module(placed.name, make_module(placed, download=fresh))
            if fresh and isinstance(placed.layer, Weighted):
                initialise(getattr(self, placed.name), placed.layer)

    def forward(self, x: Tensor, dropout_masks: Mapping[str, Tensor] | None = None) -> Tensor:
        if x.dtype == torch.uint8:
            dtype = next((parameter.dtype for parameter in self.parameters()), torch.float32)
            x = normalise(centre_crop(x, self.plan[0].input) if self.input.crop else x, self.input, dtype)
        return run_layers(self.plan, self._modules, x, dropout_masks or {}, self.kernels)

    def l2_weights(self) -> list[tuple[nn.Parameter, float]]:
        """Each weight that the recipe penalises, with its rate."""
        return [
            (getattr(self, placed.name).weight, placed.layer.l2)
            for placed in self.plan
            if isinstance(placed.layer, Weighted) and placed.layer.l2
        ]
