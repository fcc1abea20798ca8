"""The first step's float32 gradients on the fast kernels, which the float64 run never uses.

Rounding decides which way a ReLU or a pool goes at a near tie, and every earlier gradient follows. So the whole network
gets a loose limit, and each layer a tight one on inputs that both sides share. The references are in float64, as
TensorFlow's own float32 batch norm is off by several hundredths on large images.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from torchcorn.comparing.checks import Check
from torchcorn.comparing.child import Child
from torchcorn.comparing.twin.feeding import ShortRun, build_graph, tensorflow_batches
from torchcorn.data.samples import Samples
from torchcorn.kernels.accelerate import accelerate
from torchcorn.model.variables import variables_of
from torchcorn.recipe.layers import Dropout
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.state import TrainState, batches_for, restore_state
from torchcorn.training.step import compute_gradients

LAYER_TOLERANCE, NETWORK_TOLERANCE = 1e-3, 3e-2
_TIMES_STOCK = 10  # A deep network magnifies any rounding, so its limit follows stock torch's own error.
_LEAST_SHARE = 0.1  # Of its fellows. A gradient that should be zero, as before a batch norm, is all rounding.


def check_gradients(tensorflow: Child, run: ShortRun) -> list[Check]:
    start, samples = run.start, run.samples
    kernels = "stock" if run.recipe.train.kernels == "stock" else "fused"  # "auto" passes small networks by.
    exact = _with(start, precision="float64")
    build_graph(tensorflow, run, "float64")
    theirs = tensorflow.ask("gradients", batch=next(tensorflow_batches(run)))
    whole = {
        each: _largest(_network_gaps(_with(start, precision="float32", kernels=each), samples, theirs))
        for each in {kernels, "stock"}
    }
    limit = max(NETWORK_TOLERANCE, _TIMES_STOCK * whole["stock"][0] * (kernels != "stock"))
    found = {
        "first step's gradients": (*whole[kernels], limit),
        "each layer's gradients": (*_largest(dict(_layer_gaps(exact, samples, kernels))), LAYER_TOLERANCE),
    }
    where = "stock torch" if kernels == "stock" else "the fast kernels"
    return [
        Check("float32", name, gap, most, f"on {where}, largest in {key}") for name, (gap, key, most) in found.items()
    ]


def _with(start: Checkpoint, **settings: str) -> Checkpoint:
    recipe = replace(start.info.recipe, train=replace(start.info.recipe.train, **settings))
    return dataclasses.replace(start, info=replace(start.info, recipe=recipe))


def _first_gradients(state: TrainState, samples: Samples) -> None:
    compute_gradients(state, batches_for(state, samples)[0])


def _network_gaps(start: Checkpoint, samples: Samples, theirs: Mapping[str, np.ndarray]) -> dict[str, float]:
    _first_gradients(state := restore_state(start), samples)
    ours = {key: parameter.grad for key, parameter in state.network.named_parameters()}
    variables = [variable for variable in variables_of(start.info.plan) if variable.key in theirs]
    expected = {variable.key: variable.to_torch(theirs[variable.key], torch.float64) for variable in variables}
    least = _LEAST_SHARE * max(map(_size, expected.values()))
    return {key: _gap(ours[key], gradient, least) for key, gradient in expected.items()}


def _layer_gaps(exact: Checkpoint, samples: Samples, kernels: str) -> Iterator[tuple[str, float]]:
    """Against float64 torch, which the float64 run holds to TensorFlow, on the input and gradient of that run."""
    state, met = restore_state(exact), {}

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.retain_grad()
            met[layer] = inputs[0].detach().float(), output

    singles = (placed for placed in exact.info.plan if len(placed.inputs) == 1)
    layers = {each.name: state.network.get_submodule(each.name) for each in singles if type(each.layer) is not Dropout}
    hooks = [layer.register_forward_hook(keep) for layer in layers.values()]
    _first_gradients(state, samples)
    for hook in hooks:
        hook.remove()
    for name, layer in ((name, layer) for name, layer in layers.items() if layer in met):
        given, output = met.pop(layer)
        assert output.grad is not None
        wanted, *of_weights = _gradients(layer, given.double(), output.grad)
        ours, *others = _gradients(accelerate(layer.float(), kernels), given, output.grad.float())
        least = _LEAST_SHARE * max(map(_size, of_weights), default=0)
        gaps = (_gap(*pair, least) for pair in zip(others, of_weights, strict=True))
        yield name, max(_gap(ours, wanted, _LEAST_SHARE * _size(output.grad)), *gaps, 0)


def _gradients(layer: nn.Module, given: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    given = given.clone().requires_grad_()
    return torch.autograd.grad(layer(given), [given, *trained], upstream)


def _size(values: Tensor) -> float:
    return math.sqrt(values.double().square().mean())


def _gap(ours: Tensor | None, wanted: Tensor, least: float) -> float:
    """The length of a gradient's error over its own length."""
    gap = _size(wanted if ours is None else ours - wanted) / (max(_size(wanted), least) or 1.0)
    return math.inf if math.isnan(gap) else gap


def _largest(gaps: Mapping[str, float]) -> tuple[float, str]:
    return max(((gap, key) for key, gap in gaps.items()), default=(0.0, "no layer"))
