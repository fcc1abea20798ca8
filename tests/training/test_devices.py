"""Training on CUDA, and what stands in for other devices on a CPU."""

import sys

import pytest
import torch

import torchcorn
from tests.helpers import TINY, assert_same_run, logged
from tests.training.modules import JITTER, Residual
from torchcorn.model.devices import full_float32, warn_if_bfloat16_is_slow
from torchcorn.reporting.events import tensorboard_installed

RICH = [*TINY, "augment.gain=0.2", "augment.contrast=[0.8, 1.2]", "train.steps=10"]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"module": Residual, "transform": JITTER}])
def test_cuda_trains_resumes_and_evaluates(colour_photos, tmp_path, options):
    def train(run, steps):
        settings = [*RICH, "train.precision=float64", f"train.steps={steps}"]
        return torchcorn.train("corn", colour_photos, tmp_path / run, settings, device="cuda", **options)

    test = train("whole", 20)["test"]
    train("parts", 10), train("parts", 20)
    assert_same_run(tmp_path / "whole", tmp_path / "parts", tolerance=1e-8)
    assert logged(tmp_path / "whole")[-1][1] < logged(tmp_path / "whole")[0][1]
    for device in ("cuda", "cpu"):
        scores = torchcorn.evaluate(tmp_path / "whole", colour_photos, device=device, module=options.get("module"))
        assert scores["loss"] == pytest.approx(test["loss"], rel=1e-6)


@pytest.mark.cuda
def test_float32_on_cuda_is_the_cpus(colour_photos, tmp_path):
    for device in ("cpu", "cuda"):
        torchcorn.train("corn", colour_photos, tmp_path / device, [*RICH, "optimizer.type=sgd"], device=device)
    assert_same_run(tmp_path / "cpu", tmp_path / "cuda", tolerance=1e-5)


def test_tf32_is_off_within_and_back_afterwards():
    before = torch.backends.cudnn.conv.fp32_precision
    with full_float32("cuda"):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.parametrize(("capabilities", "warns"), [({"neon": True}, True), ({"neon": True, "bf16": True}, False)])
def test_the_bfloat16_warning_on_arm(monkeypatch, caplog, capabilities, warns):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    warn_if_bfloat16_is_slow(torch.device("cpu"))
    assert ("no bfloat16" in caplog.text) == warns


def test_a_folder_named_tensorboard_is_not_the_package(tmp_path, monkeypatch):
    (tmp_path / "tensorboard").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "tensorboard", raising=False)
    assert not tensorboard_installed()
