"""Optimizers, frozen layers and the moving average, against their definitions."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import torchcorn
from tests.helpers import TINY, assert_same_run
from torchcorn.data.batches import Batch
from torchcorn.recipe.files import load_recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.folder import open_checkpoint
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.state import initial_checkpoint, restore_state
from torchcorn.training.step import apply_gradients, compute_gradients

RATE, L2 = 0.01, 0.3


def adamw(w, g, slots, t):
    slots[0], slots[1] = 0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g * g
    return w - RATE * 0.01 * w - RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * slots[0] / (np.sqrt(slots[1]) + 1e-8)


def centred_rmsprop(w, g, slots, t):
    slots[0], slots[1] = 0.9 * (slots[0] if t > 1 else 1) + 0.1 * g * g, 0.9 * slots[1] + 0.1 * g
    slots[2] = 0.5 * slots[2] + RATE * g / np.sqrt(slots[0] - slots[1] ** 2 + 1e-10)
    return w - slots[2]


@pytest.mark.parametrize(
    ("keys", "update"),
    [
        (["type=adamw"], adamw),
        (["type=rmsprop", "momentum=0.5", "centered=true"], centred_rmsprop),
        (["type=sgd", "weight_decay=0.2"], lambda w, g, *_: w - RATE * (g + 0.2 * w)),
    ],
)
def test_updates_follow_the_formulas(keys, update):
    keys = [f"optimizer.{key}" for key in (*keys, f"learning_rate={RATE}")]
    recipe = load_recipe("mnist-softmax", [*keys, f"model.layers.0.l2={L2}", "train.precision=float64"])
    card = ModelCard(classes=("a", "b"), shape=(2, 2, 1), resize=Resize(2, 2, 1))
    state = restore_state(initial_checkpoint(RunInfo(recipe=recipe, card=card)))
    weight, slots = state.network.get_parameter("dense1.weight"), [0, 0, 0]
    expected, pixels = weight.detach().numpy().copy(), torch.arange(0, 240, 20, dtype=torch.uint8).view(3, 1, 2, 2)
    for number in range(1, 6):
        compute_gradients(state, Batch(pixels, torch.tensor([0, 1, 1]), 3))
        expected = update(expected, weight.grad.numpy() + L2 * expected, slots, number)
        apply_gradients(state)
        np.testing.assert_allclose(weight.detach(), expected, rtol=1e-12)


def test_frozen_layers_keep_weights_and_statistics(colour_photos, tmp_path):
    def train(run, *overrides):
        settings = [*TINY, "optimizer.weight_decay=0.1", "train.evaluate_every=2", *overrides]
        torchcorn.train("cifar10", colour_photos, tmp_path / run, settings)
        return open_checkpoint(tmp_path / run)

    start = train("start", "train.steps=2").averages
    frozen = [f"train.start_from={tmp_path / 'start'}", "model.freeze=[conv1, *_norm1]"]
    tuned = train("whole", *frozen, "train.steps=4")
    for weights in (tuned.weights, tuned.averages):
        assert {key.split(".")[0] for key in start if start[key].equal(weights[key])} == {"conv1", "batch_norm1"}
        assert all(start[key].equal(weights[key]) for key in start if key.startswith(("conv1.", "batch_norm1.")))
    for steps in (2, 4):
        train("parts", *frozen, f"train.steps={steps}")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(torchcorn.InputError, match=r"no layer with weights is named cnv1\. They are conv1"):
        train("typo", "model.freeze=[cnv1]")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.add_module("0", nn.Linear(2, 2)),
    ],
)
def test_the_average_follows_a_model_that_changes(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    average = MovingAverage(model, decay=0.5, warm_up=False)
    change(model)
    nn.init.constant_(model[0].weight, 3)
    for step in range(60):
        average.update(step)
    x = torch.ones(1, 2, dtype=model[0].weight.dtype)
    torch.testing.assert_close(average.model(x), model(x))
    model[0] = nn.Linear(2, 3)
    with pytest.raises(torchcorn.InputError, match="new MovingAverage"):
        average.update(60)


def test_the_average_of_a_steady_model_answers_as_it_does():
    model, x = nn.Sequential(nn.BatchNorm1d(2)), torch.tensor([[5.0, 1.0], [9.0, 2.0]])
    average = MovingAverage(model, decay=0.5)
    model(x)
    average.update(0)
    torch.testing.assert_close(average.model(x), model.eval()(x))
