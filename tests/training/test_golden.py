"""Twenty steps recorded on real TensorFlow 1.13.1, replayed through our training step."""

import numpy as np
import pytest
import torch

from torchcorn import TFRecordDataset
from torchcorn.data.batches import Batch
from torchcorn.model.forms.windows import FlatLinear
from torchcorn.recipe.files import load_recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training import step
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.state import restore_state

SCOPES = {"conv1": "layer1-conv1", "conv2": "layer3-conv2", "dense1": "layer5-fc1", "dense2": "layer6-fc2"}
SHRUNK = ["model.layers.conv1.channels=4", "model.layers.conv2.channels=8", "optimizer.learning_rate=0.001"]


def recorded_weights(recording, prefix):
    weights = {}
    for name, scope in SCOPES.items():
        matrix = torch.from_numpy(recording[f"{prefix}/{scope}/Variable"])
        weights[f"{name}.weight"] = matrix.permute(3, 2, 0, 1) if matrix.dim() == 4 else matrix.T
        weights[f"{name}.bias"] = torch.from_numpy(recording[f"{prefix}/{scope}/Variable_1"])
    return weights


def replay(golden, *overrides):
    recording, records = np.load(golden / "run.npz"), TFRecordDataset(golden / "train.tfrecords")
    card = ModelCard(classes=("0", "1", "2"), shape=(18, 18, 3), resize=Resize(18, 18))
    info = RunInfo(recipe=load_recipe("corn-tutorial", [*SHRUNK, *overrides]), card=card)
    state = restore_state(Checkpoint(0, info, recorded_weights(recording, "step0/weights")))
    for numbers, kept, expected in zip(*(recording[key] for key in ("batches", "dropout_keep", "losses")), strict=True):
        loss = step.train_step(state, Batch(*records.gather(numbers), 8, {"dropout1": torch.from_numpy(kept)}))
        assert loss.item() == pytest.approx(expected, rel=2e-6, abs=0)
        if state.step in (1, 10, 20):
            for ours, name in ((state.network, "weights"), (state.average.model, "ema")):
                theirs = recorded_weights(recording, f"step{state.step}/{name}")
                torch.testing.assert_close(dict(ours.state_dict()), theirs, rtol=0, atol=1e-5)
    assert state.step == 20


@pytest.mark.parametrize("kernels", ["stock", "fused"])
def test_replay_matches_tensorflow(golden, kernels):
    replay(golden, f"train.kernels={kernels}")


def stock_epsilon(monkeypatch):
    monkeypatch.setattr(step, "set_adam_epsilon", lambda *_: None)
    return []


def l2_without_the_half(monkeypatch):
    return ["model.layers.dense1.l2=2e-4", "model.layers.dense2.l2=2e-4"]


def average_without_warm_up(monkeypatch):
    return ["average.warm_up=false"]


def average_after_the_update(monkeypatch):
    update, apply_gradients = MovingAverage.update, step.apply_gradients

    def late(state):
        apply_gradients(state)
        update(state.average, state.step - 1)

    monkeypatch.setattr(MovingAverage, "update", lambda *_: None)
    monkeypatch.setattr(step, "apply_gradients", late)
    return []


def flatten_channels_first(monkeypatch):
    monkeypatch.setattr(FlatLinear, "forward", lambda layer, x: torch.nn.Linear.forward(layer, x.flatten(1)))
    return []


@pytest.mark.parametrize(
    "mistake",
    [stock_epsilon, l2_without_the_half, average_without_warm_up, average_after_the_update, flatten_channels_first],
)
def test_each_mistake_fails_the_replay(golden, monkeypatch, mistake):
    overrides = mistake(monkeypatch)
    with pytest.raises(AssertionError, match=r"not close|approx|Obtained"):
        replay(golden, "train.kernels=stock", *overrides)
