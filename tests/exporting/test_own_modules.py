import subprocess
import sys

import pytest
import torch
from PIL import Image
from torch import nn

import torchcorn
from tests.exporting.serving import FORMATS, assert_near, noise, served

ALONE = """
import sys
sys.modules["torchcorn"] = sys.modules["tests"] = None
import torch
torch.save(torch.jit.load("model.pt")(torch.load("images.pt")), "outputs.pt")
"""


class Residual(nn.Module):
    def __init__(self, outputs, shape, width=8):
        super().__init__()
        self.stem = nn.Conv2d(shape[2], width, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(0.2))
        self.head = nn.Linear(width, outputs)

    def features(self, x):
        x = self.stem(x).relu()
        return (x + self.block(x)).mean((2, 3))

    def forward(self, x):
        return self.head(self.features(x))


class Branching(Residual):
    def forward(self, x):
        return self.head(self.features(x)) * (2 if bool(x.mean() > 0) else 3)


class Counting(Residual):
    def forward(self, x, **options):
        return self.head(self.features(x).view(len(x), -1))


class AcrossTheBatch(Residual):
    def forward(self, x):
        features = self.features(nn.functional.interpolate(x, (300, 300)))
        return self.head(features - features.mean(0))


class ThroughPillow(Residual):
    def forward(self, x):
        brightest = Image.fromarray(x[0, 0].numpy()).getextrema()[1]
        return self.head(self.features(x - brightest))


class AlwaysRandom(Residual):
    def forward(self, x):
        return self.head(nn.functional.dropout(self.features(x), 0.5, True))


@pytest.fixture(scope="module")
def own_run(colour_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "recipe.toml").write_text(
        "data.size = 16\ninput = { crop = 12, range = [-1, 1] }\ntrain = { steps = 5, batch_size = 8 }"
    )
    torchcorn.train(folder / "recipe.toml", colour_photos, folder / "run", module=Residual)
    return folder / "run"


def test_its_torchscript_runs_where_neither_torchcorn_nor_the_module_is(cli, own_run, colour_photos, tmp_path):
    cli("export", own_run, tmp_path / "model.pt", "--module", "tests.exporting.test_own_modules:Residual")
    torch.save(images := noise(3, 3, 40, 30), tmp_path / "images.pt")
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_near(torch.load(tmp_path / "outputs.pt"), torchcorn.load(own_run, module=Residual)(images))
    assert len(torchcorn.predict(tmp_path / "model.pt", colour_photos)) == 36


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS[1:])
def test_its_other_exports_need_nothing(own_run, tmp_path, format):
    path, images = torchcorn.export(own_run, tmp_path / f"model.{format}", module=Residual), noise(3, 3, 40, 30)
    for model in (served(path), torchcorn.load(path)):
        assert_near(model(images), torchcorn.load(own_run, module=Residual)(images))


@pytest.mark.parametrize("module", [Branching, Counting, AcrossTheBatch])
def test_torchscript_follows_branches_and_the_whole_batch(own_run, tmp_path, module):
    path = torchcorn.export(own_run, tmp_path / "model.pt", module=module)
    for images in (noise(5, 3, 16, 16) // 4, 255 - noise(5, 3, 16, 16) // 4):
        for model in (served(path), torchcorn.load(path)):
            assert_near(model(images), torchcorn.load(own_run, module=module)(images), 1e-3)


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("model.pt", None, "needs your own module"),
        ("model.pt", lambda outputs, shape: Residual(outputs, shape, 9), "does not fit the run's weights"),
        ("model.pt", ThroughPillow, "cannot be exported as torchscript"),
        ("model.pt2", Branching, "cannot be exported as pt2.*data-dependent"),
        ("model.pt", AlwaysRandom, "random numbers"),
        ("model.py", Residual, "spells out a recipe's layers"),
    ],
)
def test_a_module_that_will_not_do_gets_the_reason(own_run, tmp_path, capfd, name, module, message):
    with pytest.raises((torchcorn.InputError, torchcorn.CheckFailed), match=message):
        torchcorn.export(own_run, tmp_path / name, module=module)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
