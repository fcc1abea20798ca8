import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import torchcorn
from tests.helpers import TINY, make_photos
from torchcorn.exporting import formats, publish, torchscript
from torchcorn.recipe.files import bundled_recipes

SMALL = [*TINY, "data.size=32", "data.validation_first=0", "train.steps=3", "optimizer.learning_rate=1e-3"]
SMALL_BACKBONE = ["model.layers.0.name=test_resnet", "model.layers.0.pretrained=false"]

# Between them, these recipes hold every kind of layer and both tasks. `make test-slow` covers the rest.
QUICK = {"cifar10-tutorial", "cifar10", "corn-moisture", "pretrained"}
MATRIX = [
    pytest.param(name, suffix, marks=[] if suffix == ".pt" or name in QUICK else pytest.mark.slow)
    for name in bundled_recipes()
    for suffix in (".pt", ".pt2", ".onnx")
]

WITHOUT_TORCHCORN = """
import json, sys
sys.modules["torchcorn"] = None
import torch
model = torch.jit.load(sys.argv[1])
torch.save([model(images) for images in torch.load(sys.argv[2])], sys.argv[2])
print(json.dumps(model.classes))
"""


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def numbered_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("numbered"), ("11.8", "13", "30.6"))


@pytest.fixture(scope="module")
def scripted(colour_run, tmp_path_factory):
    return torchcorn.export(colour_run, tmp_path_factory.mktemp("export") / "model.pt")


def run_with_its_own_runtime(path, images):
    if path.suffix == ".onnx":
        return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0])
    return (torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module())(images)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|not writable)")
@pytest.mark.parametrize(("recipe", "suffix"), MATRIX)
def test_every_export_of_every_recipe_matches_the_predictor(numbered_photos, tmp_path, recipe, suffix):
    run = tmp_path / "run"
    torchcorn.train(recipe, numbered_photos, run, SMALL + (SMALL_BACKBONE if recipe == "pretrained" else []))
    path, predictor = torchcorn.export(run, tmp_path / f"model{suffix}"), torchcorn.load(run)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [path.name, "run"]
    for count in (1, 7):
        images = pixels(count, predictor.card.shape[2], 32, 32)
        torch.testing.assert_close(run_with_its_own_runtime(path, images), predictor(images), rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(*(torchcorn.predict(model, numbered_photos) for model in (run, path)), strict=True):
        assert theirs == pytest.approx(ours, abs=1e-4)
    for private in (numbered_photos, Path(torchcorn.__file__).parent):
        assert str(private).encode() not in path.read_bytes()


def test_torchscript_runs_without_torchcorn_on_any_size(colour_run, scripted, tmp_path):
    batches = [pixels(1, 3, 16, 16), pixels(9, 3, 16, 16), pixels(2, 3, 50, 31), pixels(2, 1, 16, 16)]
    torch.save(batches, tmp_path / "io.pt")
    command = [sys.executable, "-c", WITHOUT_TORCHCORN, scripted, tmp_path / "io.pt"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["blue", "green", "red"]
    predictor = torchcorn.load(colour_run)
    torch.testing.assert_close(torch.load(tmp_path / "io.pt"), [predictor(images) for images in batches])


def test_torchscript_refuses_floats_instead_of_misreading_them(scripted):
    with pytest.raises(torch.jit.Error, match="Expected uint8"):
        run_with_its_own_runtime(scripted, torch.rand(1, 3, 16, 16))


def test_an_export_that_differs_is_not_published(colour_run, tmp_path, monkeypatch):
    def save_wrongly(network, *arguments):
        list(network.buffers())[-1].add_(0.1)
        return torchscript.save(network, *arguments)

    monkeypatch.setitem(publish.WRITERS, "torchscript", save_wrongly)
    (tmp_path / "model.pt").write_text("earlier")
    with pytest.raises(torchcorn.CheckFailed, match="differs"):
        torchcorn.export(colour_run, tmp_path / "model.pt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_runs_checkpoints_and_exports_in_each_others_place(cli, colour_run, colour_photos, scripted, golden, tmp_path):
    checkpoint = colour_run / "checkpoints" / "step-00000020.safetensors"
    assert torchcorn.evaluate(checkpoint, colour_photos)["step"] == 20
    assert torchcorn.evaluate(scripted, make_photos(tmp_path / "new", seed=5))["accuracy"] == 1
    assert torchcorn.evaluate(scripted, colour_photos)["count"] == 12
    assert "It is an export" in cli("export", scripted, tmp_path / "again.pt", exit_code=2).stderr
    for tensorflow in (golden, golden / "model-10.index"):
        assert "import-tf" in cli("predict", tensorflow, colour_photos, exit_code=2).stderr
    torch.save({"weight": torch.zeros(1)}, tmp_path / "foreign.pt")
    assert "not a torchcorn" in cli("predict", tmp_path / "foreign.pt", colour_photos, exit_code=2).stderr
    assert "--format" in cli("export", colour_run, tmp_path / "model.bin", exit_code=2).stderr


def test_damaged_and_newer_exports_are_refused(scripted, tmp_path, monkeypatch):
    data = np.fromfile(scripted, np.uint8)
    data[len(data) // 2] ^= 1
    data.tofile(tmp_path / "flipped.pt")
    with pytest.raises(torchcorn.InputError, match="damaged"):
        torchcorn.load(tmp_path / "flipped.pt")
    monkeypatch.setattr("torchcorn.exporting.loading.EXPORT_VERSION", formats.EXPORT_VERSION - 1)
    with pytest.raises(torchcorn.InputError, match="Upgrade"):
        torchcorn.load(scripted)
