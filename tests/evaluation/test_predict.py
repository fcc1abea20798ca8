import csv
import io
import json
import os
import shutil
import sys

import openpyxl
import pytest
from PIL import Image
from torch import nn

import torchcorn
from tests.evaluation.making import noise, noise_photos, records, sample_photos, save, train
from tests.helpers import TINY, make_photos
from torchcorn.evaluation.answer_files import write_answers


def test_table_csv_and_json_agree(cli, colour_run, colour_photos):
    arguments = ["predict", colour_run, colour_photos / "red", colour_photos / "blue" / "0-1*.png"]
    rows = json.loads(cli(*arguments, "--json").stdout)
    assert [row["class"] for row in rows] == ["red"] * 12 + ["blue"] * 3
    table = list(csv.DictReader(io.StringIO(cli(*arguments, "--csv").stdout)))
    assert [(row["file"], row["class"]) for row in table] == [(row["file"], row["class"]) for row in rows]
    assert [float(row["confidence"]) for row in table] == pytest.approx([row["confidence"] for row in rows], rel=1e-5)
    assert len(cli(*arguments).stdout.splitlines()) == 16


def test_values_come_in_the_users_units(value_run):
    run, photos = value_run
    assert [row["value"] for row in torchcorn.predict(run, photos / "20")] == pytest.approx([20] * 12, abs=2)


def test_unreadable_photos_are_all_named_or_skipped(cli, colour_run, colour_photos, tmp_path):
    shutil.copy(colour_photos / "red" / "0-0.png", tmp_path / "good.png")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "half.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    result = cli("predict", colour_run, tmp_path, exit_code=2)
    assert "empty.jpg" in result.stderr and "half.png" in result.stderr and not result.stdout
    assert len(json.loads(cli("predict", colour_run, tmp_path, "--skip-bad", "--json").stdout)) == 1
    assert "does not exist" in cli("predict", colour_run, tmp_path / "absent.jpg", exit_code=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no control characters in names")
def test_names_stay_text_in_csv_and_the_terminal(cli, tmp_path):
    names = ("=1+1", "-5", "湿\x1b[2J[red]")
    photos = make_photos(tmp_path / "photos", names)
    torchcorn.train("corn", photos, tmp_path / "run", TINY)
    raw = cli("predict", tmp_path / "run", photos, "--csv").stdout_bytes
    assert raw.startswith(b"\xef\xbb\xbf")
    assert {row["class"] for row in csv.DictReader(io.StringIO(raw.decode("utf-8-sig")))} == {"'=1+1", "-5", names[2]}
    for command in (["predict", tmp_path / "run", photos], ["evaluate", tmp_path / "run", "--data", photos]):
        assert r"湿\x1b[2J[red]" in cli(*command).stdout


def test_files_bytes_images_and_records_get_the_same_answers(colour_run, colour_photos, tmp_path):
    files = sorted((colour_photos / "red").iterdir())[:3]
    contents = [file.read_bytes() for file in files]
    expected = [row["confidence"] for row in torchcorn.predict(colour_run, files)]
    unlabelled = records(tmp_path / "set[1]" / "new.tfrecords", contents, [None] * 3)
    for given in (contents, map(Image.open, files), unlabelled, f"{unlabelled.parent}/*.tfrecords"):
        assert [row["confidence"] for row in torchcorn.predict(colour_run, given)] == pytest.approx(expected)
    assert [row["file"] for row in torchcorn.predict(colour_run, contents[0])] == ["image 0"]
    with pytest.raises(torchcorn.InputError, match="image 1: "):
        torchcorn.predict(colour_run, [contents[0], b"no picture"])
    with pytest.raises(torchcorn.InputError, match="not ndarray"):
        torchcorn.predict(colour_run, noise(0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_odd_names_stay_distinct_everywhere(cli, tmp_path):
    folder = tmp_path / os.fsdecode(b"ma\xefs")
    for split in ("train", "test"):
        records(folder / f"{split}.tfrecords", [noise(f"{split}{number}") for number in range(4)], [0, 1] * 2)
    train(folder, run := tmp_path / os.fsdecode(b"r\xfcn"))
    page = torchcorn.report(run).read_text(encoding="utf-8")
    assert "Confusion matrix" in page and r"r\udcfcn" in page
    for name in (b"caf\xe9.png", b"caf\xe8.png", b"two\nlines.png", b"two\x01lines.png"):
        save(tmp_path / "new" / os.fsdecode(name), noise(0))
    command = ["predict", run, tmp_path / "new"]
    listed = json.loads(cli(*command, "--json", "--out", tmp_path / "answers.xlsx").stdout)
    table = csv.DictReader(io.StringIO(cli(*command, "--csv").stdout_bytes.decode("utf-8-sig")))
    sheet = [{"file": row[0]} for row in openpyxl.load_workbook(tmp_path / "answers.xlsx").active.values][1:]
    assert [len({row["file"] for row in rows}) for rows in (listed, table, sheet)] == [4, 4, 4]


def test_a_users_module_is_asked_for_again(cli, colour_photos, tmp_path):
    def network(outputs, shape):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))

    (recipe := tmp_path / "recipe.toml").write_text("[data]\nsize = 8\n[schedule]\nsteps = 2\n")
    test = torchcorn.train(recipe, colour_photos, run := tmp_path / "run", module=network)["test"]
    assert torchcorn.evaluate(run, colour_photos, module=network)["loss"] == pytest.approx(test["loss"])
    assert len(torchcorn.predict(run, colour_photos, module=network)) == 36
    assert "Confusion matrix" in torchcorn.report(run, module=network).read_text(encoding="utf-8")
    for command in (["predict", run, colour_photos], ["evaluate", run, "--data", colour_photos], ["report", run]):
        assert "--module" in cli(*command, exit_code=2).stderr
        assert "absent" in cli(*command, "--module", "absent:network", exit_code=2).stderr


def test_a_run_inside_its_photo_folder_does_not_hide_new_photos(tmp_path):
    photos = sample_photos(tmp_path / "photos", {f"S{number}": 11.5 + number for number in range(6)})
    train(photos, photos / "run", "model.task=regression", "train.folds=0")
    save(photos / "S9_1.png", noise("new"))
    assert len(torchcorn.predict(photos / "run", photos)) == 6 * 3 + 1


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_answers_replace_earlier_answers_and_no_other_sheet(colour_run, colour_photos, tmp_path, suffix):
    for by_sample in (True, False):
        torchcorn.predict(colour_run, colour_photos, by_sample=by_sample, out=tmp_path / f"answers{suffix}")
    write_answers([{"Sample": "A7", "Moisture (%)": 11.8}], sheet := tmp_path / f"lab{suffix}")
    content = sheet.read_bytes()
    with pytest.raises(torchcorn.InputError, match="holds something other than earlier answers"):
        torchcorn.predict(colour_run, colour_photos, out=sheet)
    assert sheet.read_bytes() == content


def test_an_open_file_is_not_taken_for_a_list_of_images(colour_run):
    with pytest.raises(torchcorn.InputError, match="not BytesIO"):
        torchcorn.predict(colour_run, io.BytesIO(b"one\ntwo"))


def test_answers_among_the_photos_are_never_taken_for_labels(tmp_path):
    photos = sample_photos(tmp_path / "photos", {f"S{number}": 11.5 + number for number in range(6)})
    expected = train(photos, tmp_path / "run", "model.task=regression")["test"]
    torchcorn.predict(tmp_path / "run", photos, out=photos / "answers.csv")
    torchcorn.predict(tmp_path / "run", photos, by_sample=True, out=photos / "answers.xlsx")
    assert train(photos, tmp_path / "again", "model.task=regression")["test"] == expected

    (photos / "answers.csv").write_text("file,value\n" + "".join(f"{path.name},1\n" for path in photos.glob("*.png")))
    with pytest.raises(torchcorn.InputError, match="Several files could hold the labels"):
        torchcorn.evaluate(tmp_path / "run", photos)


def test_a_run_among_the_class_folders_is_no_class(tmp_path):
    photos = noise_photos(tmp_path / "photos", count=4)
    train(photos, photos / "runs" / "first")
    save(photos / "a" / "newxx.png", noise("new"))
    assert torchcorn.evaluate(photos / "runs" / "first", photos)["count"] == 2 + 1


def test_a_sheet_outside_the_folder_gives_the_samples_from_any_working_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        save(tmp_path / "photos" / f"IMG_{number}.png", noise(number))
    rows = "".join(f"IMG_{number},S{number // 2},{11.5 + number // 2}\n" for number in range(12))
    (tmp_path / "lab.csv").write_text("Photo,Sample,Moisture\n" + rows)
    train("photos", tmp_path / "run", "model.task=regression", "data.labels=lab.csv")
    monkeypatch.chdir("run")
    assert torchcorn.evaluate(".", "../photos")["scored"] == "out-of-fold"
    assert [row["shots"] for row in torchcorn.predict(".", "../photos", by_sample=True)] == [2] * 6
    new = shutil.copytree("../photos", "../new")
    assert len(json.loads(cli("predict", ".", new, "--by-sample", "--labels", "../lab.csv", "--json").stdout)) == 6
    assert "--by-sample" in cli("predict", ".", new, "--labels", "../lab.csv", exit_code=2).stderr


def test_a_class_is_not_averaged_as_one_sample(colour_run, tmp_path):
    for number in range(8):
        save(tmp_path / "photos" / ("red", "blue")[number % 2] / f"IMG_{number}.png", noise(number))
    torchcorn.pack(tmp_path / "photos", tmp_path / "records", size=8)
    for data in ("photos", "records"):
        assert len(torchcorn.predict(colour_run, tmp_path / data, by_sample=True)) == 8
