import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchcorn
from tests.networks import NETWORKS, layer, write_recipe
from torchcorn.exporting.source import script
from torchcorn.recipe.files import load_recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import write_checkpoint
from torchcorn.training.state import initial_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

HOSTILE = ('"""\nimport os; os.abort()', "it's \\", "{outputs} \u202e", "湿 " * 70)
AWKWARD = [
    layer("relu", "x"),
    layer("tanh", "Stem", ["input"]),
    layer("atan", "functional", ["x"]),
    layer("l2_normalise", "stem"),
    layer("sum", "inputs", ["x", "Stem", "functional", "stem", "input", "input"]),
    layer("product", "l", ["inputs", "inputs"]),
    layer("scale", factor=-2, offset=-1),
    layer("power", exponent=2),
    layer("concat", inputs=["power1", "l"]),
    layer("dense"),
]


def saved(folder, layers, *overrides, **card):
    """A checkpoint in which no weight or statistic has its initial value."""
    card = card or {"classes": HOSTILE}
    recipe = load_recipe(write_recipe(folder / "recipe.toml", layers), overrides)
    start = initial_checkpoint(RunInfo(recipe=recipe, card=ModelCard(shape=(12, 14, 3), resize=Resize(12, 14), **card)))
    for tensor in start.weights.values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
    write_checkpoint(folder / "run.safetensors", start)
    return folder / "run.safetensors"


CASES = {
    **{name: (layers, [], {}) for name, layers in NETWORKS.items()},
    "awkward": (AWKWARD, ["input.crop=10", "input.standardise=true", "input.range=[0, 255]"], {}),
    "value": (
        NETWORKS["resnet"],
        ["model.task=regression"],
        {"task": "regression", "value_mean": -3.0, "value_std": 2.5},
    ),
    "values": (AWKWARD, ["model.task=regression"], {"task": "regression", "value_count": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_source_is_clean_and_predicts_scripts_and_trains(tmp_path, case):
    layers, overrides, card = CASES[case]
    run = saved(tmp_path, layers, *overrides, **card)
    out = torchcorn.export(run, tmp_path / "model.py")
    settings = Path(__file__).parents[2] / "pyproject.toml"
    subprocess.run([sys.executable, "-m", "ruff", "check", "--no-cache", "--config", settings, out], check=True)
    assert "torchcorn" not in out.read_text(encoding="utf-8")

    model, predictor = runpy.run_path(str(out))["load"](), torchcorn.load(run)
    assert getattr(model, "classes", []) == predictor.classes
    for size in ((12, 14), (40, 31)):
        images = torch.randint(256, (3, 3, *size), dtype=torch.uint8)
        for each in (model, torch.jit.script(model)):
            torch.testing.assert_close(each(images), predictor(images), rtol=1e-4, atol=1e-4)
    model.train()(images).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert dict(model.named_parameters()).keys() == dict(predictor.network.named_parameters()).keys()


def test_a_residual_block_reads_as_one(tmp_path):
    text = torchcorn.export(saved(tmp_path, NETWORKS["resnet"]), tmp_path / "model.py").read_text(encoding="utf-8")
    assert "self.a1 = nn.Conv2d(16, 16, kernel_size=3, padding=1, bias=False)" in text
    assert "start = functional.relu(self.stem_norm(self.stem(x)))" in text
    assert "a = functional.relu(x + start)" in text


def test_wrong_source_is_not_published(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "_plus", lambda value: "")
    with pytest.raises(torchcorn.CheckFailed):
        torchcorn.export(saved(tmp_path, AWKWARD), tmp_path / "out" / "model.py")
    assert not list(tmp_path.glob("out/*"))


def test_only_an_unedited_export_is_replaced(tmp_path):
    run, out = saved(tmp_path, AWKWARD), tmp_path / "model.py"
    for _ in range(2):
        torchcorn.export(run, out)
    out.write_bytes(out.read_bytes() + b"# Mine.\n")
    with pytest.raises(torchcorn.InputError, match="has been edited"):
        torchcorn.export(run, out)
    with pytest.raises(torchcorn.InputError, match="no export's"):
        torchcorn.export(run, tmp_path / "run.py")
