"""`model.tie_turns`, by what it promises: a quarter turn of the image changes nothing."""

import pytest
import torch

import torchcorn
from tests.helpers import TINY
from torchcorn.runs.folder import open_checkpoint

BRANCHES = """
augment = { flip_left_right = true, flip_up_down = true, transpose = true }
[model]
tie_turns = true
layers = [
    { type = "conv", channels = 10, kernel = 4, stride = 2, std = 0.3 },
    { type = "relu", name = "stem" },
    { type = "conv", channels = 10, kernel = 3, std = 0.3, bias = 0.1 },
    { type = "sum", inputs = ["stem", "conv2"] },
    { type = "max_pool" },
    { type = "global_pool" },
    { type = "dense", units = 8, std = 0.5 },
    { type = "relu" },
    { type = "dense", std = 0.5 },
]
[train]
precision = "float64"
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "branches.toml").write_text(BRANCHES)
    return tmp_path / "branches.toml"


def move_under_a_turn(network):
    pixels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels[:, :, :5] //= 4
    return float((network(pixels) - network(pixels.rot90(1, (2, 3)))).detach().abs().max())


def test_a_trained_network_gives_a_turned_image_the_same_answer(recipe, colour_photos, tmp_path):
    settings = [*TINY, "optimizer.learning_rate=0.02", "optimizer.orthogonalise=true"]
    torchcorn.train(recipe, colour_photos, tmp_path / "run", [*settings, "train.steps=1"])
    first = open_checkpoint(tmp_path / "run").weights
    torchcorn.train(recipe, colour_photos, tmp_path / "run", [*settings, "train.steps=12"])
    last = open_checkpoint(tmp_path / "run").weights
    assert all((last[key] - first[key]).abs().max() > 0.01 for key in first)
    assert move_under_a_turn(torchcorn.load(tmp_path / "run")) < 1e-9
    assert len(last["conv1.weight"].flatten(1).unique(dim=0)) == 10


@pytest.mark.parametrize("override", ["model.tie_turns=false", "augment.flip_up_down=false", "augment.transpose=false"])
def test_where_orientation_may_matter_nothing_is_tied(recipe, override):
    assert move_under_a_turn(torchcorn.build_model(recipe, 3, (16, 16, 3))) < 1e-9
    assert move_under_a_turn(torchcorn.build_model(recipe, 3, (16, 16, 3), [override])) > 1e-3


def test_the_outputs_of_a_convolutional_head_stay_apart(recipe):
    layers = (
        '[{type = "conv", channels = 8, kernel = 3}, {type = "conv", channels = 4, kernel = 1}, {type = "global_pool"}]'
    )
    network = torchcorn.build_model(recipe, 4, (8, 8, 3), [f"model.layers={layers}"])
    assert network(torch.ones(1, 3, 8, 8, dtype=torch.float64)).std() > 1e-3
