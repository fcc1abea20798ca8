"""The user's own module and transform."""

import copy
import random
import sys

import numpy as np
import pytest
import rich.progress  # noqa: F401  It draws from `random` as it is imported.
import torch
from torch import nn
from torchvision.transforms import v2

import torchcorn
from tests.helpers import TINY, assert_same_run, logged, make_photos, sets
from tests.training.modules import JITTER, Awkward, Residual
from torchcorn.runs.folder import open_checkpoint

SHORT = [*TINY, "train.steps=8", "train.evaluate_every=4"]


def train(photos, run, *overrides, **options):
    return torchcorn.train("corn", photos, run, [*SHORT, *overrides], **options)


def from_every_generator(image):
    return JITTER(image).roll((random.randrange(3), np.random.randint(3)), (1, 2))


@pytest.mark.parametrize(("factory", "optimizer"), [(Residual, "adamw"), (Awkward, "adam"), (Awkward, "rmsprop")])
def test_a_resume_ends_on_the_same_bits(colour_photos, tmp_path, factory, optimizer):
    options, kind = {"module": factory, "transform": from_every_generator}, f"optimizer.type={optimizer}"
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    train(colour_photos, tmp_path / "whole", kind, **options)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    random.random(), np.random.random(), torch.rand(1)
    for steps in (4, 8):
        train(colour_photos, tmp_path / "parts", kind, f"train.steps={steps}", **options)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(torchcorn.InputError, match="started with a transform"):
        train(colour_photos, tmp_path / "parts", kind, module=factory)
    with pytest.raises(torchcorn.InputError, match="started with your own module"):
        train(colour_photos, tmp_path / "parts", kind, transform=JITTER)


def test_a_copy_learns_and_what_is_frozen_stays(colour_photos, tmp_path):
    own = Residual(3)
    own.stem[1].requires_grad_(False)
    before = copy.deepcopy(own.state_dict())
    result = train(colour_photos, tmp_path, "train.steps=30", "optimizer.learning_rate=0.02", module=own)
    assert result["test"]["accuracy"] == 1 == torchcorn.evaluate(tmp_path, colour_photos, module=own)["accuracy"]
    torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)
    checkpoint = open_checkpoint(tmp_path)
    for weights in (checkpoint.weights, checkpoint.averages):
        assert {key for key in before if before[key].equal(weights[key])} == {k for k in before if "stem.1" in k}
    assert not checkpoint.averages["block.1.running_var"].equal(checkpoint.weights["block.1.running_var"])


def test_the_transform_gets_each_image_with_draws_of_its_own(colour_photos, tmp_path):
    draws = []

    def note(image):
        assert (image.dtype, image.shape) == (torch.uint8, (3, 16, 16))
        draws.append(torch.rand(()).item())
        return torch.zeros_like(image)

    train(colour_photos, tmp_path, transform=note)
    assert len(set(draws)) == 8 * 8
    assert logged(tmp_path)[-1][1] > 1  # Black images teach nothing.


class Viewing(nn.Module):
    def __init__(self, outputs, shape):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(16 * 16 * 16, outputs)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(x.size(0), -1))


@pytest.mark.parametrize("kernels", ["stock", "fused"])
def test_a_module_may_flatten_with_view(colour_photos, tmp_path, kernels):
    test = train(colour_photos, tmp_path, f"train.kernels={kernels}", module=Viewing)["test"]
    scores = torchcorn.evaluate(torchcorn.export(tmp_path, tmp_path / "model.pt", module=Viewing), colour_photos)
    assert scores["loss"] == pytest.approx(test["loss"], abs=1e-5)


class Pair(Residual):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": Residual(5)}, r"gives shape \(2, 5\).*\(2, 3\)"),
        ({"module": Pair}, "gives a tuple"),
        ({"module": nn.Linear(5, 3)}, "fails on float images of 2x3x16x16"),
        ({"module": Residual(3).requires_grad_(False)}, "no weight to train"),
        ({"module": lambda: None}, "number of outputs"),
        ({"module": "nets.py"}, r"package\.file:factory"),
        ({"module": "tests.training.modules:absent"}, "Could not import.*absent"),
        ({"transform": v2.ToDtype(torch.float32, scale=True)}, r"gives torch\.float32"),
        ({"transform": v2.RandomCrop(12)}, r"gives shape \(3, 12, 12\).*input\.crop"),
    ],
)
def test_a_misfit_is_named_and_leaves_nothing(colour_photos, tmp_path, options, message):
    with pytest.raises(torchcorn.InputError, match=message):
        train(colour_photos, tmp_path / "new" / "run", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_needs_no_layers_and_the_run_names_no_code(cli, colour_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "shop_nets.py").write_text("from tests.training.modules import Residual as make")
    (tmp_path / "bare.toml").write_text("[input]\ncrop = 12")
    command = ["train", "bare.toml", "--data", colour_photos, "--run", "run", *sets(SHORT)]
    assert "--module" in cli(*command, exit_code=2).stderr
    cli(*command, "--module", "shop_nets:make")
    assert not any(b"shop_nets" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    with pytest.raises(torchcorn.InputError, match="needs your own module"):
        torchcorn.load("run")
    with pytest.raises(torchcorn.InputError, match=r"does not fit.*stem\.0\.weight \(4x3x3x3 here, 8x3x3x3"):
        torchcorn.load("run", module=Residual(3, width=4))


BRANCHED = """[model]
layers = [
    { type = "conv", name = "stem", channels = 4, kernel = 3 },
    { type = "dense", name = "left" },
    { type = "global_pool", inputs = ["stem"] },
    { type = "dense", name = "right" },
    { type = "sum", inputs = ["left", "right"] },
]"""


@pytest.mark.parametrize("classes", ["abc", "ab"])
@pytest.mark.parametrize("kind", ["branches", "instance"])
def test_start_from_gives_any_network_a_new_head(colour_photos, tmp_path, kind, classes):
    (recipe := tmp_path / "branched.toml").write_text(BRANCHED)
    modules = [Residual(3), Residual(len(classes))] if kind == "instance" else [None, None]
    torchcorn.train(recipe, colour_photos, tmp_path / "old", SHORT, module=modules[0])
    still = [*SHORT, f"train.start_from={tmp_path / 'old'}", "optimizer.learning_rate=1e-30", "train.seed=1"]
    torchcorn.train(
        recipe, make_photos(tmp_path / "photos", classes, seed=1), tmp_path / "new", still, module=modules[1]
    )
    old, new = (open_checkpoint(tmp_path / run).weights for run in ("old", "new"))
    renewed = {key for key in new if key.endswith("weight") and not new[key].equal(old[key])}
    assert renewed == ({"head.weight"} if kind == "instance" else {"left.weight", "right.weight"})


def test_a_final_softmax_is_refused(colour_photos, tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.LazyLinear(3), nn.Softmax(1))
    with pytest.raises(torchcorn.InputError, match="should give logits"):
        torchcorn.train("corn", colour_photos, tmp_path / "run", TINY, module=module)
