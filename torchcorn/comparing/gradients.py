"""The first step's float32 gradients on the fast kernels, which the float64 run never uses."""

import dataclasses
import math

import numpy as np
from msgspec.structs import replace

from torchcorn.comparing.checks import Check
from torchcorn.comparing.child import Child
from torchcorn.comparing.feeding import build_graph, tensorflow_batches
from torchcorn.data.samples import Samples
from torchcorn.model.variables import variables_of
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.state import restore_state
from torchcorn.training.step import compute_gradients

# Rounding decides which way a ReLU or a pool goes at a near tie, and the gradient follows. About one unit in a million
# differs, which moves the gradient by the root of that. A small network has few such batches, so others are tried.
TOLERANCE = 5e-3
_TRIES = 3
_LEAST_SHARE = 1e-3  # Of the largest gradient. One that should be zero, as before a batch norm, is all rounding.


def check_gradients(tensorflow: Child, start: Checkpoint, samples: Samples) -> Check:
    recipe = start.info.recipe
    kernels = "stock" if recipe.train.kernels == "stock" else "fused"  # "auto" would pass a small network by.
    info = replace(start.info, recipe=replace(recipe, train=replace(recipe.train, kernels=kernels)))
    batches, closest = build_graph(tensorflow, start, samples), (math.inf, "")
    for step, batch in enumerate(tensorflow_batches(batches, _TRIES)):
        theirs = tensorflow.ask("gradients", batch=batch)
        state = restore_state(dataclasses.replace(start, info=info))
        compute_gradients(state, batches[step])
        ours = {
            each.key: each.to_tensorflow(gradient)
            for each in variables_of(info.plan)
            if each.key in theirs and (gradient := state.network.get_parameter(each.key).grad) is not None
        }
        closest = min(closest, _largest_gap(ours, theirs), key=lambda found: (found[0], not found[1]))
        if closest[0] <= TOLERANCE:
            break
    where = "stock torch" if kernels == "stock" else "the fast kernels"
    return Check("float32", "first step's gradients", closest[0], TOLERANCE, f"on {where}, largest in {closest[1]}")


def _largest_gap(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> tuple[float, str]:
    """The length of a gradient's error over its own length, for the weight where that is largest."""

    def size(values: np.ndarray) -> float:
        return math.sqrt(np.square(values, dtype=np.float64).mean())

    least = _LEAST_SHARE * max(map(size, theirs.values())) or 1.0
    gaps = {key: size(ours.get(key, 0) - gradient) / max(size(gradient), least) for key, gradient in theirs.items()}
    return max((math.inf if math.isnan(gap) else gap, key) for key, gap in gaps.items())
