import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchcorn
from tests.helpers import TINY, make_photos
from torchcorn.evaluation.evaluate import watch
from torchcorn.evaluation.scores import score
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard

LOOK = {"shape": (1, 1, 1), "resize": Resize(1, 1)}


def test_class_scores():
    scores = score(ModelCard(classes=("a", "b", "c"), **LOOK), np.eye(3)[[0, 1, 1, 1]], np.array([0, 0, 1, 2]))
    assert scores["confusion"] == [[1, 1, 0], [0, 1, 0], [0, 1, 0]]
    assert [(row["recall"], row["precision"]) for row in scores["per_class"]] == [(0.5, 1), (1, 1 / 3), (0, None)]
    assert scores["loss"] == pytest.approx(np.log(np.e + 2) - 0.5)


def test_value_scores():
    card = ModelCard(task="regression", value_mean=12, **LOOK)
    scores = score(card, np.array([11.0, 13, 20, 16]), np.array([10.0, 10, 20, 20]))
    assert [scores[key] for key in ("mae", "rmse", "r2", "baseline_mae")] == pytest.approx([2, 6.5**0.5, 0.74, 5])
    assert [(row["level"], row["bias"]) for row in scores["per_level"]] == [(10, 2), (20, -2)]
    assert len(score(card, np.zeros(100), np.arange(100.0))["per_level"]) == 10


def test_the_command_scores_the_test_split(cli, colour_run, colour_photos):
    averaged, raw = (
        json.loads(cli("evaluate", colour_run, "--data", colour_photos, "--json", *flags).stdout)
        for flags in ([], ["--weights", "raw"])
    )
    assert (averaged["count"], averaged["accuracy"], averaged["weights"], raw["weights"]) == (12, 1, "ema", "raw")
    assert averaged["loss"] != raw["loss"]
    assert "95% interval" in cli("evaluate", colour_run, "--data", colour_photos).stdout


def test_training_photos_never_leak_into_the_score(colour_run, colour_photos, tmp_path):
    grown = make_photos(shutil.copytree(colour_photos, tmp_path / "grown"), count=2, seed=1)
    (grown / "red" / "0-0.png").rename(grown / "red" / "renamed.png")
    assert torchcorn.evaluate(colour_run, grown)["count"] == 12 + 6
    assert torchcorn.evaluate(colour_run, make_photos(tmp_path / "new", ["red"], 5, seed=2))["count"] == 5


def test_classes_are_matched_by_name_by_number_or_refused(colour_run, tmp_path, caplog):
    photos = make_photos(tmp_path / "photos", seed=3)
    torchcorn.pack(photos, tmp_path / "shuffled", size=16, classes=["red", "blue", "green"])
    assert torchcorn.evaluate(colour_run, tmp_path / "shuffled")["accuracy"] == 1
    assert "by number" not in caplog.text

    bare = shutil.copy(tmp_path / "shuffled" / "test.tfrecords", tmp_path)
    with pytest.raises(torchcorn.InputError, match="far better in the order red, blue, green"):
        torchcorn.evaluate(colour_run, bare)
    assert "matched by number" in caplog.text
    assert torchcorn.evaluate(colour_run, bare, overrides=["data.classes=[red,blue,green]"])["accuracy"] == 1

    with pytest.raises(torchcorn.InputError, match="does not know: 'rot'"):
        torchcorn.evaluate(colour_run, make_photos(tmp_path / "foreign", ["rot", "green"], seed=4))


def test_regression_reports_in_the_users_units(cli, value_run):
    run, photos = value_run
    scores = json.loads(cli("evaluate", run, "--data", photos, "--json").stdout)
    assert [row["level"] for row in scores["per_level"]] == [11.8, 20, 30.5]
    assert scores["mae"] < 1 < 6 < scores["baseline_mae"]
    assert "always guessing" in cli("evaluate", run, "--data", photos).stdout


def test_watch_scores_each_checkpoint_and_ends_with_the_run(colour_photos, tmp_path):
    watcher, steps = watch(tmp_path, colour_photos), []
    with ThreadPoolExecutor(1) as other:
        first = other.submit(next, watcher)

        def let_the_watcher_start(row):
            if row["step"] == 11:
                steps.append(first.result(timeout=60)["step"])

        torchcorn.train("corn", colour_photos, tmp_path, TINY, let_the_watcher_start)
    assert steps + [scores["step"] for scores in watcher] == [10, 20, 30]
