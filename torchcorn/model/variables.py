"""A recipe's parameters as TensorFlow variables: their names and their layouts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from torchcorn.errors import InputError
from torchcorn.recipe.layers import (
    AveragePool,
    Conv,
    Dense,
    Dropout,
    GlobalPool,
    Lrn,
    MaxPool,
    Relu,
    Weighted,
    kind,
    pair,
)
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import Placed, layer_names

# What TensorFlow appends to a variable's name, for its average and for each of torch's optimizer slots.
ENDINGS = {
    "average": "ExponentialMovingAverage",
    "exp_avg": "Adam",
    "exp_avg_sq": "Adam_1",
    "momentum_buffer": "Momentum",
}
_TWINNED_LAYERS = (Conv, Dense, Relu, MaxPool, AveragePool, GlobalPool, Lrn, Dropout)


@dataclass(frozen=True)
class Variable:
    key: str  # In the state_dict.
    name: str  # In TensorFlow.
    shape: tuple[int, ...]  # In TensorFlow: kernels are HWIO, and dense weights are (inputs, outputs).


def require_twin(recipe: Recipe, purpose: str) -> None:
    layers = recipe.model.layers
    named = zip(layer_names(map(kind, layers)), layers, strict=True)
    if strangers := [name for name, layer in named if not isinstance(layer, _TWINNED_LAYERS)]:
        raise InputError(
            f"This recipe has no TensorFlow twin, because of {', '.join(strangers)}. {purpose} takes convolution, "
            "dense, ReLU, pooling, LRN and dropout layers, as in the tutorial recipes."
        )


def variables_of(plan: Sequence[Placed]) -> list[Variable]:
    """In order of creation. Without `tf_names`, each has the name that a bare tf.Variable would get."""
    layers = [(placed, placed.layer) for placed in plan if isinstance(placed.layer, Weighted)]
    unnamed = unnamed_variables({name for _, layer in layers for name in layer.tf_names})
    variables = []
    for placed, layer in layers:
        fan_in = (*pair(layer.kernel), placed.input[2]) if isinstance(layer, Conv) else (math.prod(placed.input),)
        shapes = {"weight": (*fan_in, placed.output[-1])} | (
            {} if layer.bias is False else {"bias": placed.output[-1:]}
        )
        for position, (part, shape) in enumerate(shapes.items()):
            name = layer.tf_names[position] if position < len(layer.tf_names) else next(unnamed)
            variables.append(Variable(f"{placed.name}.{part}", name, shape))
    return variables


def unnamed_variables(taken: set[str]) -> Iterator[str]:
    names = (f"Variable_{number}" if number else "Variable" for number in count())
    return (name for name in names if name not in taken)


def slots_of(recipe: Recipe) -> tuple[str, ...]:
    if recipe.optimizer.type == "adam":
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if recipe.optimizer.momentum else ()


def to_torch(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Dense layers flatten in TensorFlow's order, so their weights need only a transpose."""
    return torch.tensor(np.ascontiguousarray(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T), dtype=dtype)


def to_tensorflow(tensor: Tensor) -> np.ndarray:
    array = tensor.detach().cpu().numpy()
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
