"""Files written by release 0.1.0, from generated pixels. They must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import torchcorn
from tests.helpers import logged

RELEASE = Path(__file__).parent / "fixtures" / "release-0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.mark.parametrize("model", ["run", "model.pt"])
def test_the_released_model_gives_the_same_answers(model):
    images, _ = torchcorn.TFRecordDataset(RELEASE / "records", split="test").gather([0, 1])
    predictor = torchcorn.load(RELEASE / model)
    assert predictor.classes == ["blue", "green", "red"]
    torch.testing.assert_close(predictor(images), torch.tensor(EXPECTED["logits"]), rtol=1e-4, atol=1e-5)


def test_the_released_run_resumes_on_the_same_course(tmp_path):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    torchcorn.train(run / "recipe.toml", RELEASE / "records", run, ["train.steps=10"])
    assert [loss for _, loss in logged(run)] == pytest.approx(EXPECTED["losses"], rel=1e-4)
    assert torchcorn.report(run).is_file()
