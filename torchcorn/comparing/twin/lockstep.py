"""Arithmetic: the same float64 steps on both sides, held against each other number by number."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from torchcorn.comparing.checks import Check, difference
from torchcorn.comparing.child import Child
from torchcorn.comparing.twin.feeding import ShortRun, build_graph, tensorflow_batches
from torchcorn.model.variables import Variable, variables_of
from torchcorn.recipe.layer_rules import Weighted
from torchcorn.recipe.layers import Dropout
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.state import TrainState, initial_checkpoint, restore_state
from torchcorn.training.step import train_step

TOLERANCE = 1e-9
WATCHED_IMAGES = 4  # Layer outputs are compared for these; the loss covers the whole batch.
# Training amplifies rounding until even two correct runs part, so ours resumes from TensorFlow's state this often.
REJOIN_EVERY = 20
_MOST_DEVIATIONS = 6.0  # Chance exceeds this once in 500 million.
_MASK_STEPS = 20
Reference = Mapping[str, Any]


@dataclass
class Arithmetic:
    losses: dict[str, list[float]] = field(default_factory=lambda: {"tensorflow": [], "torchcorn": []})
    by_step: dict[str, list[float]] = field(default_factory=dict)  # The largest difference of each kind.
    by_layer: dict[str, float] = field(default_factory=dict)
    partings: list[dict[str, Any]] = field(default_factory=list)  # The first of each kind, earliest first.

    def checks(self) -> list[Check]:
        details = {each["kind"]: f"first at step {each['step']}, in {each['name']}" for each in self.partings}
        return [
            Check("float64", kind, max(differences), TOLERANCE, details.get(kind, ""))
            for kind, differences in self.by_step.items()
        ]


def reference_steps(tensorflow: Child, run: ShortRun) -> Iterator[Reference]:
    """TensorFlow's run. Nothing that torchcorn computes enters it."""
    build_graph(tensorflow, run)
    for step, batch in enumerate(tensorflow_batches(run), start=1):
        yield tensorflow.ask("step", batch=batch, watched=WATCHED_IMAGES, with_slots=step % REJOIN_EVERY == 0)


def hold_against(
    references: Iterable[Reference], run: ShortRun, advance: Callable[[], None] = lambda: None
) -> Arithmetic:
    found, outputs = Arithmetic(), dict[str, np.ndarray]()
    state = _watched(run.start, outputs)
    variables = {each.key: each for each in variables_of(run.start.info.plan)}
    for step, reference in enumerate(references, start=1):
        outputs.clear()
        loss = float(train_step(state, run.batches[state.step]))
        found.losses["tensorflow"].append(reference["loss"])
        found.losses["torchcorn"].append(loss)
        reached = state.checkpoint()
        weights = _gaps(reached.weights, reference["weights"], variables)
        # In the order of computing, so that the first to part is the cause of the rest.
        gaps = {
            "layer outputs": {
                name: difference(outputs.get(name, math.nan), theirs) for name, theirs in reference["layers"].items()
            },
            "loss": {"the loss": difference(loss, reference["loss"])},
            "moving statistics": {key: gap for key, gap in weights.items() if not variables[key].is_trained},
            "averages": _gaps(reached.averages, reference["averages"], variables),
            "weights": {key: gap for key, gap in weights.items() if variables[key].is_trained},
        }
        for name, gap in gaps["layer outputs"].items():
            found.by_layer[name] = max(gap, found.by_layer.get(name, 0.0))
        for kind, named in ((kind, named) for kind, named in gaps.items() if named):
            found.by_step.setdefault(kind, []).append(max(named.values()))
            name = next((name for name, gap in named.items() if gap > TOLERANCE), None)
            if name and all(earlier["kind"] != kind for earlier in found.partings):
                found.partings.append({"step": step, "kind": kind, "name": name, "difference": named[name]})
        if step % REJOIN_EVERY == 0:
            state = _watched(_their_state(reached, reference, variables), outputs)
        advance()
    return found


def check_draws(tensorflow: Child, run: ShortRun) -> list[Check]:
    """Both sides share the initial weights and the masks, so those are held to TensorFlow's distributions instead."""
    plan, recipe = run.start.info.plan, run.recipe
    # Tying sums the draws in fours, so they are held to the distribution before that.
    untied = structs.replace(recipe, model=structs.replace(recipe.model, tie_turns=False))
    drawn = initial_checkpoint(structs.replace(run.start.info, recipe=untied)) if recipe != untied else run.start
    keeps = {placed.name: placed.layer.keep for placed in plan if isinstance(placed.layer, Dropout)}
    theirs = tensorflow.ask("draw", keeps=list(keeps.values()))
    initial, kept = {}, {}
    for placed in plan:
        if isinstance(placed.layer, Weighted) and placed.layer.std:
            values = drawn.weights[f"{placed.name}.weight"].double().numpy() / placed.layer.std
            # The squares of a normal truncated at 2 have a deviation under 1.
            chance = math.sqrt(1 / values.size + 1 / theirs["count"])
            deviations = abs(np.square(values).mean() - theirs["std"] ** 2) / chance
            initial[placed.name] = deviations if np.abs(values).max() < theirs["limit"] * 1.001 else math.inf
    masks = [
        {name.partition(".")[0]: mask for name, mask in run.batches[step].dropout_masks.items()}
        for step in range(_MASK_STEPS if keeps else 0)
    ]
    for (name, keep), share in zip(keeps.items(), theirs["kept"], strict=True):
        count, ours = (sum(int(measure(each[name])) for each in masks) for measure in (torch.numel, torch.sum))
        chance = math.sqrt(keep * (1 - keep) * (1 / count + 1 / theirs["count"])) + 1 / count
        kept[name] = abs(ours / count - share) / chance
    return [
        Check("draws", name, float(scores[worst]), _MOST_DEVIATIONS, f"standard errors, largest in {worst}")
        for name, scores in (("initial weights' spread", initial), ("share that dropout keeps", kept))
        for worst in sorted(scores, key=scores.__getitem__)[-1:]
    ]


def _watched(checkpoint: Checkpoint, outputs: dict[str, np.ndarray]) -> TrainState:
    """A state whose network leaves its input and each layer's output in `outputs`, channels last."""

    def keep(name: str, module: object, inputs: tuple[Tensor, ...], output: Tensor | None = None) -> None:
        outputs[name] = (inputs[0] if output is None else output)[:WATCHED_IMAGES].detach().movedim(1, -1).numpy()

    state = restore_state(checkpoint)
    state.network.register_forward_pre_hook(partial(keep, "input"))
    for name, module in state.network.named_children():
        module.register_forward_hook(partial(keep, name))
    return state


def _gaps(
    ours: Mapping[str, Tensor], theirs: Mapping[str, np.ndarray], variables: Mapping[str, Variable]
) -> dict[str, float]:
    """Absolute up to 1: where a gradient is near zero, Adam magnifies its rounding whatever the weight's size."""
    return {
        key: difference(variables[key].to_tensorflow(ours[key]), theirs[key], 1.0) if key in ours else math.inf
        for key in theirs
    }


def _their_state(reached: Checkpoint, reference: Reference, variables: Mapping[str, Variable]) -> Checkpoint:
    def taken(group: str) -> dict[str, Tensor]:
        arrays = reference[group].items()
        return {key: variables[key.partition("/")[0]].to_torch(array, torch.float64) for key, array in arrays}

    weights, averages = reached.weights | taken("weights"), reached.averages | taken("averages")
    return replace(reached, weights=weights, averages=averages, optimizer=reached.optimizer | taken("slots"))
