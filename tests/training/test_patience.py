"""Stopping on the validation score, and the best checkpoint."""

import pytest
import torch

import torchcorn
from tests.helpers import TINY, assert_same_run
from torchcorn.runs.course import Course
from torchcorn.runs.folder import Run, open_checkpoint

PATIENT = [*TINY, "train.patience=3", "train.evaluate_every=2", "train.save_every=1", "train.keep=2"]
# The step at which the best accuracy comes again with a lower loss is kept, though it is no improvement.
SCRIPT = {2: (0.5, 1), 4: (0.4, 1), 5: (1.0, 0), 6: (0.8, 1), 8: (0.8, 0.5), 10: (0.7, 0), 12: (0.8, 0.7), 14: (0.9, 0)}


@pytest.fixture
def scripted(monkeypatch):
    after_evaluation = Course.after_evaluation

    def from_script(course, row, is_regular):
        accuracy, loss = SCRIPT[row["step"]]
        return after_evaluation(course, row | {"accuracy": accuracy, "loss": loss}, is_regular)

    monkeypatch.setattr(Course, "after_evaluation", from_script)


def train(photos, run, *overrides):
    result = torchcorn.train("corn", photos, run, [*PATIENT, *overrides])
    assert result["test"]["step"] == result["best_step"] == open_checkpoint(run).step
    return result["step"], result["best_step"]


def test_it_stops_keeps_the_best_and_resumes_exactly(colour_photos, tmp_path, scripted):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert train(colour_photos, whole) == train(colour_photos, whole) == (12, 8)
    assert list(Run(whole).checkpoints()) == [8, 11, 12]
    assert torchcorn.evaluate(whole, colour_photos)["step"] == 8
    ends = [train(colour_photos, parts, f"train.steps={steps}") for steps in (5, 10, 30)]
    assert ends == [(5, 5), (10, 8), (12, 8)]
    torch.testing.assert_close(Run(whole).newest().weights, Run(parts).newest().weights, rtol=0, atol=0)
    assert train(colour_photos, whole, "train.patience=4", "train.steps=14") == (14, 14)
    with pytest.raises(torchcorn.InputError, match="evaluate_every was 2"):
        train(colour_photos, whole, "train.evaluate_every=3")

    Run(parts).checkpoints()[8].write_bytes(b"")
    with pytest.raises(torchcorn.InputError, match=r"step 8, is damaged.*step-00000012"):
        torchcorn.load(parts)


def test_a_real_plateau_ends_the_run_also_after_an_interruption(colour_photos, tmp_path):
    def fail(row):
        assert row["step"] < 3

    assert train(colour_photos, tmp_path / "whole")[0] < 30
    with pytest.raises(AssertionError):
        torchcorn.train("corn", colour_photos, tmp_path / "parts", PATIENT, fail)
    train(colour_photos, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_the_test_split_never_stands_in(colour_photos, tmp_path):
    with pytest.raises(torchcorn.InputError, match="needs a validation split"):
        train(colour_photos, tmp_path / "run", "data.validation=0")
