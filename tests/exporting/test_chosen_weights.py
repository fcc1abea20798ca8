"""A run has trained weights and their averages. Each export gives those that were asked for, in the user's units."""

import runpy

import pytest
import torch

import torchcorn
from tests.evaluation.making import sample_photos, train
from torchcorn.tf_files.bundle import read_bundle

IMAGES = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    photos = sample_photos(folder / "photos", {f"S{number}": 10.5 + 3 * number for number in range(8)})
    train(photos, folder / "run", "model.task=regression", "train.folds=0", "average.decay=0.9", "schedule.steps=4")
    raw, averaged = (torchcorn.load(folder / "run", weights)(IMAGES) for weights in ("raw", "ema"))
    assert (raw - averaged).abs().min() > 0.01
    return folder / "run"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("weights", ["raw", "ema"])
@pytest.mark.parametrize("name", ["model.py", "model.pt"])
def test_source_and_torchscript(run, tmp_path, name, weights):
    path = torchcorn.export(run, tmp_path / name, weights=weights)
    model = runpy.run_path(path)["load"]() if name == "model.py" else torch.jit.load(path)
    torch.testing.assert_close(model(IMAGES), torchcorn.load(run, weights)(IMAGES))


@pytest.mark.parametrize(("weights", "ending"), [("raw", ""), ("ema", "/ExponentialMovingAverage")])
def test_a_tensorflow_checkpoint_holds_both(run, tmp_path, weights, ending):
    stored = read_bundle(torchcorn.export(run, tmp_path / "back", "tf1"))
    values = (
        IMAGES.movedim(1, -1).flatten(1).numpy() / 255 @ stored[f"Variable{ending}"] + stored[f"Variable_1{ending}"]
    )
    assert values[:, 0] == pytest.approx(torchcorn.load(run, weights)(IMAGES).numpy(), rel=1e-5)
