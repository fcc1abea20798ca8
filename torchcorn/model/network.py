"""A recipe's layers as an ordinary nn.Module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchcorn.errors import InputError
from torchcorn.model.forms import torch_form
from torchcorn.model.pixels import centre_crop, to_range
from torchcorn.model.turns import tie, tied_axes, turn_positions
from torchcorn.recipe.layer_rules import Weighted, pair
from torchcorn.recipe.layers import Backbone
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import Placed, place_layers

# Attributes of a Network, and of its forms in TorchScript, fx and source, beyond those of its class.
_OWN_NAMES = {
    *("plan", "tied", "sources", "last_reader", "crop", "black", "white", "standardised", "weight_like", "training"),
    *("code", "graph", "meta", "save", "original_name", "classes", "fit_images"),
    *("range", "int", "bool", "str", "torch", "ops", "annotate", "getattr", "Tensor"),  # In saved TorchScript.
}


@torch.fx.wrap
def from_pixels(
    x: Tensor, crop: tuple[int, int], low: float, high: float, standardised: bool, weight_like: Tensor
) -> Tensor:
    if x.dtype != torch.uint8:
        return x
    pixels = centre_crop(x, crop[0], crop[1]) if crop[0] > 0 else x
    return to_range(pixels, low, high, standardised, weight_like.dtype)


class Network(nn.ModuleDict):
    """Its children are the layers, by name and in order.

    uint8 NCHW pixels get the recipe's crop and normalisation first. Floats go to the first layer as they are.
    With `fresh=False` nothing is initialised or downloaded, as a state_dict will follow.
    """

    weight_like: Tensor

    def __init__(self, recipe: Recipe, image_shape: Sequence[int], outputs: int, fresh: bool = True) -> None:
        super().__init__()
        self.plan = place_layers(recipe, image_shape, outputs)
        self.sources = {placed.name: list(placed.sources) for placed in self.plan}
        self.last_reader = {source: placed.name for placed in self.plan for source in placed.sources}
        self.crop = pair(recipe.input.crop or 0)
        (self.black, self.white), self.standardised = recipe.input.range, recipe.input.standardise
        self.register_buffer("weight_like", torch.zeros(()), persistent=False)  # Follows `to`, also in TorchScript.
        for placed in self.plan:
            if placed.name in _OWN_NAMES or hasattr(Network, placed.name):
                raise InputError(f"A layer cannot be named {placed.name}, as torch modules use that name themselves.")
            self[placed.name] = _make_layer(placed, fresh)
        self.tied = tuple(tied_axes(recipe, self.plan))
        if fresh:
            for weight, positions in self.turn_ties():
                if weight.ndim > 1:
                    tie(weight.detach(), positions, scale=0.5)  # Which keeps the spread of independent draws.

    def forward(self, x: Tensor) -> Tensor:
        x = from_pixels(x, self.crop, self.black, self.white, self.standardised, self.weight_like)
        held = {"input": x}
        for name, layer in self.items():
            if name in self.sources:
                sources = self.sources[name]
                if hasattr(layer, "lined_up"):  # Unlike `isinstance`, TorchScript settles this as it compiles.
                    x = layer([held[source] for source in sources])
                else:
                    x = layer(held[sources[0]])
                for source in sources:
                    if self.last_reader[source] == name and source in held:
                        del held[source]
                held[name] = x
        return x

    def turn_ties(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Each parameter that `model.tie_turns` ties, with the positions that `tie` takes."""
        return [(self.get_parameter(key), turn_positions(self.get_parameter(key), axes)) for key, axes in self.tied]

    def l2_weights(self) -> list[tuple[nn.Parameter, float]]:
        """Each weight that the recipe penalises, with its rate."""
        return [
            (getattr(self, placed.name).weight, placed.layer.l2)
            for placed in self.plan
            if isinstance(placed.layer, Weighted) and placed.layer.l2
        ]


def _make_layer(placed: Placed, fresh: bool) -> nn.Module:
    form, layer = torch_form(placed), placed.layer
    if isinstance(layer, Backbone):
        return form() if fresh else form(download=False)
    with torch.random.fork_rng(devices=[]):  # torch's own initial values are replaced, and must not shift ours.
        module = form()
    if fresh and isinstance(layer, Weighted):
        _initialise(module.get_parameter("weight"), layer.std)
        if layer.bias is not False:
            nn.init.constant_(module.get_parameter("bias"), layer.bias)
    return module


def _initialise(weight: Tensor, std: float | None) -> None:
    if std is None:
        bound = weight[0].numel() ** -0.5
        nn.init.uniform_(weight, -bound, bound)
    elif std == 0:
        nn.init.zeros_(weight)
    else:
        # TensorFlow redraws beyond two deviations; torch wants those bounds as absolute values.
        nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
