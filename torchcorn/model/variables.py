"""A recipe's parameters as TensorFlow variables: their names and their layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from torchcorn.errors import InputError
from torchcorn.recipe.layer_rules import Learned
from torchcorn.recipe.layers import Backbone, DepthwiseConv
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import Placed

# What TensorFlow appends to a variable's name, for its average and for each of torch's optimizer slots.
ENDINGS = {
    "average": "ExponentialMovingAverage",
    "exp_avg": "Adam",
    "exp_avg_sq": "Adam_1",
    "momentum_buffer": "Momentum",
}
_TORCH_AXES = [(), (0,), (1, 0), (2, 0, 1), (3, 2, 0, 1)]  # By rank.
STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Variable:
    key: str  # In the state_dict.
    name: str  # In TensorFlow.
    shape: tuple[int, ...]  # In TensorFlow: kernels are HWIO, and dense weights are (inputs, outputs).
    is_depthwise: bool = False  # TensorFlow splits such a kernel's outputs by input channel.

    @property
    def is_trained(self) -> bool:
        return not self.key.endswith(STATISTICS)

    def to_torch(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        return to_torch(array.reshape(*self.shape[:2], 1, -1) if self.is_depthwise else array, dtype)

    def to_tensorflow(self, tensor: Tensor) -> np.ndarray:
        return to_tensorflow(tensor).reshape(self.shape)


def require_twin(recipe: Recipe, purpose: str) -> None:
    if not recipe.model.layers or any(isinstance(layer, Backbone) for layer in recipe.model.layers):
        raise InputError(
            f"{purpose} needs a network that is written out in model.layers. A backbone or a module of your own has "
            "no TensorFlow twin."
        )


def variables_of(plan: Sequence[Placed]) -> list[Variable]:
    """In order of creation. Without `tf_names`, each has the name that a bare tf.Variable would get."""
    layers = [(placed, placed.layer) for placed in plan if isinstance(placed.layer, Learned)]
    unnamed = unnamed_variables({name for _, layer in layers for name in layer.tf_names})
    variables = []
    for placed, layer in layers:
        for position, (part, shape) in enumerate(placed.variables.items()):
            name = layer.tf_names[position] if position < len(layer.tf_names) else next(unnamed)
            is_depthwise = isinstance(layer, DepthwiseConv) and part == "weight"
            variables.append(Variable(f"{placed.name}.{part}", name, shape, is_depthwise))
    return variables


def unnamed_variables(taken: set[str]) -> Iterator[str]:
    names = (f"Variable_{number}" if number else "Variable" for number in count())
    return (name for name in names if name not in taken)


def slots_of(recipe: Recipe) -> dict[str, str]:
    """The optimizer's slots in torch, each with what TensorFlow appends to its variable's name."""
    settings = recipe.optimizer
    if settings.type == "rmsprop":
        slots = ["square_avg", *["grad_avg"] * settings.centered, "momentum_buffer"]
        return dict(zip(slots, ("RMSProp", "RMSProp_1", "RMSProp_2"), strict=False))
    slots = ["momentum_buffer"] * bool(settings.momentum) if settings.type == "sgd" else ["exp_avg", "exp_avg_sq"]
    return {slot: ENDINGS[slot] for slot in slots}


def to_torch(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Dense layers flatten in TensorFlow's order, so their weights need only a transpose."""
    return torch.tensor(np.ascontiguousarray(array.transpose(_TORCH_AXES[array.ndim])), dtype=dtype)


def to_tensorflow(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().transpose(np.argsort(_TORCH_AXES[tensor.ndim]))
