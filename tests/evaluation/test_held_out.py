"""No score includes what the model, or one that it started from, has seen."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import torchcorn
from tests.evaluation.making import noise, noise_photos, records, sample_photos, save, train
from tests.helpers import logged
from tests.records.making import example, write
from torchcorn.data import recognition
from torchcorn.evaluation.scores import headline
from torchcorn.runs.folder import open_checkpoint

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0-photos"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
VALUES = {f"S{number:02}": 11 + 0.5 * number for number in range(12)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """28 of 40 photos are trained or validated on, and then 4 are added."""
    folder = tmp_path_factory.mktemp("trained")
    train(noise_photos(folder / "photos", side=16), folder / "run", "data.validation=0.2")
    torchcorn.export(folder / "run", folder / "model.pt")
    noise_photos(folder / "photos", "new", 2, side=16)
    return folder


def unseen_in(pack, run):
    used = set(torchcorn.TFRecordDataset(next((run / "packed").iterdir())).names)
    return len(set(torchcorn.TFRecordDataset(pack, split="test").names) - used)


@pytest.mark.parametrize("model", ["run", "run/checkpoints/step-00000002.safetensors", "model.pt"])
def test_moved_renamed_and_added_photos(trained, tmp_path, model):
    moved = shutil.copytree(trained / "photos", tmp_path / "moved")
    for number, photo in enumerate(sorted(moved.rglob("*.png"))):
        Image.open(photo).save(photo.with_name(f"other{number}xx.bmp"))
        photo.unlink()
    alone = trained / model if model == "run" else shutil.copy(trained / model, tmp_path)
    scores = torchcorn.evaluate(alone, moved)
    assert (scores["count"], scores["scored"]) == (12 + 4, "held-out")


@pytest.mark.parametrize("options", [{"size": 8}, {"size": 5}, {"size": (6, 12), "fit": "crop"}, {"encoding": "jpeg"}])
def test_photos_packed_again_in_another_way(trained, tmp_path, options):
    torchcorn.pack(trained / "photos", tmp_path / "again", seed=1, test=0.6, **options)
    unseen = unseen_in(tmp_path / "again", trained / "run")
    assert 0 < unseen < 16
    assert torchcorn.evaluate(trained / "model.pt", tmp_path / "again")["count"] == unseen


def test_records_that_another_program_resized(trained, tmp_path, monkeypatch):
    photos = sorted((trained / "photos").rglob("*.png"))
    images = [np.asarray(Image.open(photo).resize((12, 12), Image.Resampling.LANCZOS)) for photo in photos]
    theirs = records(tmp_path / "theirs.tfrecords", images, [photo.parent.name for photo in photos])
    assert torchcorn.evaluate(trained / "model.pt", theirs)["count"] == 12 + 4

    monkeypatch.setattr(recognition, "MAX_SKETCHES", 20)
    train(theirs, tmp_path / "run")
    with pytest.raises(torchcorn.InputError, match="not all of them can be told apart"):
        torchcorn.evaluate(tmp_path / "run", trained / "photos")
    assert torchcorn.evaluate(tmp_path / "run", noise_photos(tmp_path / "new", "newer"))["count"] == 40


def test_a_photo_saved_again_is_known_and_its_namesake_is_not(trained, tmp_path):
    for photo in (trained / "photos").rglob("*.png"):
        name = photo.relative_to(trained / "photos")
        save((tmp_path / "mailed" / name).with_suffix(".jpg"), np.asarray(Image.open(photo)), quality=80)
        save(tmp_path / "namesakes" / name, noise(f"other {name}", 16))
    assert torchcorn.evaluate(trained / "run", tmp_path / "mailed")["count"] == 12 + 4
    assert torchcorn.evaluate(trained / "run", tmp_path / "namesakes")["count"] == 44


def test_the_training_data_can_be_scored_and_is_called_that(trained):
    own = torchcorn.evaluate(trained / "run", next(trained.glob("run/packed/*/train.tfrecords")))
    assert (own["count"], own["scored"]) == (28, "training") and "a training score" in headline(own)
    everything = torchcorn.evaluate(trained / "model.pt", trained / "photos", include_training=True)
    assert (everything["count"], everything["scored"]) == (44, "training")


def test_a_chain_of_runs_never_tests_on_what_an_earlier_one_saw(trained, tmp_path):
    torchcorn.pack(trained / "photos", tmp_path / "again", size=8, seed=1, test=0.6)
    first = shutil.copytree(trained / "run", tmp_path / "first")
    train(noise_photos(tmp_path / "others", "other"), tmp_path / "second", f"train.start_from={first}")
    shutil.rmtree(first)
    start = f"train.start_from={tmp_path / 'second'}"
    assert train(tmp_path / "again", tmp_path / "third", start)["test"]["count"] == unseen_in(
        tmp_path / "again", trained / "run"
    )


def test_an_earlier_runs_test_photos_stay_the_test_and_added_ones_are_shared_out(trained, tmp_path):
    photos = noise_photos(shutil.copytree(trained / "photos", tmp_path / "photos"), "newer", 8, side=16)
    train(photos, tmp_path / "run", f"train.start_from={trained / 'run'}", "data.split_seed=3")
    before, now = (
        set(torchcorn.TFRecordDataset(next(folder.glob("run/packed/*")), split="test").names)
        for folder in (trained, tmp_path)
    )
    assert before < now and len(now - before) == 0.3 * 20 and all("new" in name for name in now - before)


def test_a_test_split_that_repeats_the_training_split(tmp_path):
    images = [noise(number) for number in range(12)]
    records(tmp_path / "data" / "train.tfrecords", images[:8], [0, 1] * 4)
    records(tmp_path / "data" / "test.tfrecords", images[4:], [0, 1] * 4)
    assert train(tmp_path / "data", tmp_path / "run")["test"]["count"] == 4
    records(tmp_path / "data" / "test.tfrecords", images[:4], [0, 1] * 2)
    assert train(tmp_path / "data", tmp_path / "other")["test"] is None
    assert "has no test data" in torchcorn.report(tmp_path / "other").read_text(encoding="utf-8")


def test_further_shots_of_a_sample_are_not_new(tmp_path):
    train(sample_photos(tmp_path / "photos", VALUES), tmp_path / "run", "model.task=regression", "train.folds=2")
    model = torchcorn.export(tmp_path / "run", tmp_path / "model.pt")
    assert not any(name.encode() in model.read_bytes() for name in (str(tmp_path), "S01_1", "S11_2"))
    for shots in ((4, 5), (6,), (1, 2, 3)):
        later = sample_photos(tmp_path / f"later{shots[0]}", VALUES, shots, salt="later")
        with pytest.raises(torchcorn.InputError, match="samples that the model was trained on"):
            torchcorn.evaluate(model, later)
    assert torchcorn.evaluate(model, later, overrides=["data.group=.+"])["count"] == 36
    others = {sample: value + 0.1 * (number < 5) for number, (sample, value) in enumerate(VALUES.items())}
    scores = torchcorn.evaluate(model, sample_photos(tmp_path / "others", others, salt="others"))
    assert (scores["count"], scores["samples"]) == (15, 5)


def test_names_in_another_programs_records_keep_a_samples_shots_together(tmp_path):
    shots = {f"{sample}_{shot}.jpg": value for sample, value in VALUES.items() for shot in (1, 2, 3)}
    rows = [{"img_raw": noise(name).tobytes(), "label": value, "filename": name} for name, value in shots.items()]
    data = write(tmp_path / "x.tfrecords", list(map(example, rows)))
    test = train(data, tmp_path / "run", "model.task=regression", "train.folds=2")["test"]
    assert (test["scored"], test["samples"], test["count"]) == ("out-of-fold", 12, 36)


def test_touched_and_moved_photos_keep_the_runs_records(tmp_path):
    train(photos := noise_photos(tmp_path / "photos"), run := tmp_path / "run")
    packs = list((run / "packed").iterdir())
    moved = photos.rename(tmp_path / "moved")
    for photo in list(moved.rglob("*.png")):
        os.utime(photo.rename(photo.with_name(photo.name[::-1] + ".png")), (1, 1))
    assert train(moved, run, "train.steps=4")["test"]["count"] == 12
    with pytest.raises(torchcorn.InputError, match="started with other data"):
        train(noise_photos(moved, "new", 1), run, "train.steps=6")
    assert list((run / "packed").iterdir()) == packs


@pytest.fixture
def released(tmp_path):
    """An unfinished run on generated JPEG photos, and the export of its end, as release 0.1.0 wrote them."""
    return shutil.copytree(RELEASE, tmp_path / "released")


def test_a_released_run_resumes_from_its_photos(released):
    run, photos = released / "run", released / "photos"
    test = torchcorn.train(run / "recipe.toml", photos, run)["test"]
    assert [loss for _, loss in logged(run)] == pytest.approx(EXPECTED["losses"], rel=1e-4)
    assert (test["count"], test["loss"]) == pytest.approx((EXPECTED["count"], EXPECTED["loss"]), rel=1e-4)
    assert open_checkpoint(run).info.seen
    for model in (run, released / "model.pt"):
        rows = torchcorn.predict(model, photos)
        assert [row["confidence"] for row in rows] == pytest.approx(EXPECTED["confidence"], rel=1e-4)


def test_a_released_model_finds_its_training_records_or_refuses(released):
    run, model, photos = released / "run", released / "model.pt", released / "photos"
    assert torchcorn.evaluate(model, photos)["loss"] == pytest.approx(EXPECTED["loss"], rel=1e-4)
    save(photos / "dry" / "newxx.jpg", noise("new", 40))
    torchcorn.pack(photos, released / "again", size=12, seed=1, test=0.6)
    assert torchcorn.evaluate(run, released / "again")["count"] == unseen_in(released / "again", run)
    again = torchcorn.export(run, released / "again.pt")
    shutil.rmtree(run / "packed")
    assert torchcorn.evaluate(again, photos)["count"] == EXPECTED["count"] + 1
    for lost in (run, model):
        with pytest.raises(torchcorn.InputError, match="cannot tell which of these images it has seen"):
            torchcorn.evaluate(lost, photos)
    assert torchcorn.evaluate(model, photos, include_training=True)["scored"] == "unchecked"
    for name in ("dry", "wet"):
        save(released / "few" / name / "a.jpg", noise(name, 40))
    assert torchcorn.evaluate(model, released / "few")["scored"] == "unchecked"
    assert torchcorn.train(run / "recipe.toml", photos, released / "new", [f"train.start_from={run}"])["test"] is None


def test_a_folder_of_smaller_copies_under_other_names(tmp_path):
    def photo(path, number, side):
        save(path, np.asarray(Image.fromarray(noise(number, 6)).resize((96, 96)).resize((side, side))), quality=85)

    for number in range(30):
        if number < 20:
            photo(tmp_path / "photos" / "ab"[number % 2] / f"IMG_{number}.jpg", number, 96)
        photo(tmp_path / "small" / "ab"[number % 2] / f"DSC{number + 50}.jpg", number, 64)
    train(tmp_path / "photos", tmp_path / "run", "data.size=16")
    assert torchcorn.evaluate(tmp_path / "run", tmp_path / "small")["count"] == 6 + 10


def test_a_sheet_with_one_new_shot_of_each_sample(tmp_path):
    def folder(name, rows):
        for number, _, _ in rows:
            save(tmp_path / name / f"IMG_{number}.png", noise(number))
        lines = "".join(f"IMG_{number},{sample},{value}\n" for number, sample, value in rows)
        (tmp_path / name / "lab.csv").write_text("Photo,Sample,Moisture\n" + lines)
        return tmp_path / name

    old = folder("old", [(number, f"S{number // 2}", 11.5 + number // 2) for number in range(12)])
    train(old, tmp_path / "run", "model.task=regression")
    new = folder("new", [(100 + sample, f"s{sample}", 11.5 + sample) for sample in range(3, 10)])
    assert torchcorn.evaluate(tmp_path / "run", new)["count"] == 4
