"""The figures that a lab acts on, each worked out again from the answers that `predict` gives."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import torchcorn
from tests.evaluation.making import sample_photos, save, train

BY_HEART = ["model.task=regression", "data.test=0.5", "input.range=[-1,1]", "optimizer.learning_rate=0.02"]
BY_HEART += ["schedule.steps=150", "schedule.cosine_to=0", "train.batch_size=32"]


def values_of(stem, count, low, high):
    drawn = np.random.default_rng(count).uniform(low, high, count).round(2)
    return {f"{stem}{number}": value for number, value in enumerate(drawn)}


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """A model that knows its training noise by heart, and nothing else. Then new samples, and their values."""
    folder, truth = tmp_path_factory.mktemp("memorised"), values_of("N", 30, 10, 20)
    train(sample_photos(folder / "photos", values_of("S", 40, 10, 20)), folder / "run", *BY_HEART)
    return folder / "run", sample_photos(folder / "new", truth), truth


def test_intervals_come_from_photos_that_were_not_trained_on(memorised):
    run, new, truth = memorised
    rows = torchcorn.predict(run, new, by_sample=True)
    assert np.mean([row["low"] < truth[row["sample"]] < row["high"] for row in rows]) > 0.7


def test_the_report_states_predict_s_intervals_and_shows_the_largest_errors(memorised, tmp_path):
    run, new, truth = memorised
    page = torchcorn.report(run, tmp_path / "report.html", data=new).read_text(encoding="utf-8")
    photos, samples = (torchcorn.predict(run, new, by_sample=by) for by in (False, True))
    margins = [rows[0]["high"] - rows[0]["value"] for rows in (photos, samples)]
    assert margins[0] > 1.1 * margins[1]
    assert list(map(float, re.findall(r"±(\d+\.?\d*)", page))) == pytest.approx(margins, rel=0.01)

    errors = {(name := Path(row["file"]).name): row["value"] - truth[name.partition("_")[0]] for row in photos}
    shown = re.findall(r"N\d+_\d\.png", page)
    assert shown == sorted(errors, key=lambda name: -abs(errors[name]))[: len(shown)]
    assert {errors[name] > 0 for name in shown} == {True, False}


def specks(share, seed):
    """This share of them are dark."""
    is_dark = np.random.default_rng(seed).permutation(256).reshape(16, 16, 1) < 256 * share
    return np.where(is_dark, (90, 80, 70), (160, 150, 140)).astype(np.uint8)


@pytest.fixture(scope="module")
def speck_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specks")
    for percent in (45, 50, 55):
        for seed in range(8):
            save(folder / "photos" / str(percent) / f"{percent}x{seed}x.png", specks(percent / 100, seed))
    model = ["model.task=regression", 'model.layers=[{type="global_pool"},{type="dense"}]', "input.range=[-45,55]"]
    keys = ["data.size=16", "train.folds=0", "schedule.steps=80", "optimizer.learning_rate=0.02", "train.batch_size=16"]
    train(folder / "photos", folder / "run", *model, *keys)
    return folder / "run"


@pytest.mark.parametrize(
    ("share", "gains", "reason"),
    [
        (0.5, 1, "^$"),
        (0.41, 1, "far outside the training range"),
        (0.59, 1, "far outside the training range"),
        (0.5, 0.8, "darker"),
        (0.5, 1.25, "brighter"),
        (0.5, (1.1, 1, 0.9), "colour cast"),
    ],
)
def test_a_photo_is_flagged_on_either_side_of_the_familiar(speck_run, share, gains, reason):
    (row,) = torchcorn.predict(speck_run, [Image.fromarray((specks(share, 99) * gains).astype(np.uint8))])
    assert re.search(reason, row["unfamiliar"]), row
