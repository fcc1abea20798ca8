"""Each of these settings does what the manual says, where a run would still learn if it did not."""

import shutil

import numpy as np
import pytest
import torch

import torchcorn
from tests.evaluation.making import noise, records, sample_photos, train

NORMALISED = 'model.layers=[{type="conv",channels=2,kernel=3},{type="batch_norm"},{type="dense"}]'


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twenty records of noise, in batches of four."""
    path = tmp_path_factory.mktemp("settings") / "train.tfrecords"
    records(path, map(noise, range(20)), [0, 1] * 10)
    return path


def rows_of(split, *arguments):
    rows = []
    train(*arguments, on_metrics=rows.append)
    return [row for row in rows if row["split"] == split]


def test_the_rate_warms_up_falls_along_a_cosine_and_stays(data, tmp_path):
    schedule = ["schedule.steps=12", "schedule.warmup_steps=4", "schedule.cosine_to=0.1", "optimizer.learning_rate=0.5"]
    rows = rows_of("train", data, tmp_path / "run", *schedule, "train.steps=15", "train.log_every=1")
    fall = 0.05 + 0.45 * np.cos(np.linspace(0, np.pi / 2, 9)) ** 2
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.125, 0.25, 0.375, 0.5, *fall, 0.05, 0.05])


def test_the_split_seed_chooses_the_validation_records(data, tmp_path):
    losses = [
        rows_of("validation", data, tmp_path / name, "data.validation=0.3", f"data.split_seed={seed}")[0]["loss"]
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    ]
    assert losses[0] == losses[1] != losses[2]


def test_a_checkpoint_between_evaluations_answers_as_one_saved_at_an_evaluation(data, tmp_path):
    """The average's batch-norm statistics have to be measured for either."""
    common = [NORMALISED, "average.decay=0.9", "data.validation=0.2", "schedule.steps=4", "train.save_every=3"]
    images, outputs = torchcorn.TFRecordDataset(data).gather(range(4))[0], []
    for period in (3, 4):
        train(data, run := tmp_path / str(period), *common, f"train.evaluate_every={period}")
        outputs.append(torchcorn.load(run / "checkpoints" / "step-00000003.safetensors")(images))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def begun(data):
    train(data, data.with_name("run"))
    return data.with_name("run")


@pytest.mark.parametrize(
    "change",
    [
        "train.seed=1",
        "train.batch_size=5",
        "train.stratify=true",
        "train.precision=float64",
        "input.range=[-1,1]",
        "augment.shift=1",
        "loss.label_smoothing=0.1",
        "schedule.warmup_steps=2",
        "average.decay=0.5",
    ],
)
def test_a_resume_refuses_any_change_to_what_is_computed(data, begun, tmp_path, change):
    with pytest.raises(torchcorn.InputError, match=change.partition("=")[0]):
        train(data, shutil.copytree(begun, tmp_path / "run"), change, "train.steps=3")


def test_every_fold_spans_the_range_of_values(tmp_path):
    """With one sample of each value in it, a fold is as far from the mean as all the data is."""
    values = {f"S{number}": (10.5, 11.5, 14.5, 25.5)[number % 4] for number in range(12)}
    photos = sample_photos(tmp_path / "photos", values)
    rows = rows_of("validation", photos, tmp_path / "run", "model.task=regression", "train.folds=3")
    assert [(row["fold"], row["baseline_mae"]) for row in rows] == [(fold, pytest.approx(5)) for fold in (1, 2, 3)]
