"""What a newcomer meets: advice that can be followed, refusals that leave nothing, and scores that do not leak."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.helpers import TINY, sets
from torchcorn.records.format.writing import encode_example, write_records

QUICK = sets([*TINY, "schedule.steps=4"])


def shoot(folder, names, seed=0):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for name in names:
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / name)
    return folder


def write_labels(path, names, offset=0):
    """Each photo's value follows from the sample number in its name."""
    path.write_text("".join(f"{name},{int(name[1:].split('_')[0]) + 10.5 + offset}\n" for name in names))
    return path


SHOTS = [f"s{sample}_{shot}.png" for sample in range(12) for shot in (1, 2)]


def test_each_command_gives_advice_that_it_accepts(cli, value_run, tmp_path):
    photos = shoot(tmp_path / "photos", SHOTS)
    (photos / SHOTS[0]).write_bytes(b"")
    rows = "".join(f"{name};{number}.5;1.{number:02d}5\n" for number, name in enumerate(SHOTS))
    (photos / "lab.csv").write_text(f"Photo;Weight;Feuchte\n{rows}")
    for command in (
        ["pack", photos, tmp_path / "records"],
        ["train", "corn-moisture", "--data", photos, "--run", tmp_path / "run", *QUICK],
        ["evaluate", value_run[0], "--data", photos],
        ["report", value_run[0], "--data", photos, "--out", tmp_path / "page.html"],
    ):
        for wanted in ("label.column.HEADING", "decimal.point", "skip.bad(=true)?"):
            advice = re.search(rf"--(set data\.)?{wanted}", cli(*command, exit_code=2).output)[0]
            command += shlex.split(advice.replace("HEADING", "Feuchte"))
        cli(*command)


def test_advice_on_records_names_only_the_recipe_key(cli, tmp_path):
    write_records(tmp_path / "a.tfrecords", [encode_example(bytes(range(77)), 0)])
    output = cli("train", "corn", "--data", tmp_path / "a.tfrecords", "--run", tmp_path / "run", exit_code=2).output
    assert "data.shape=" in output and set(re.findall(r" --[a-z-]+", output)) == {" --set"}


def test_a_refused_training_leaves_nothing_and_removes_nothing(cli, tmp_path):
    photos = shoot(tmp_path / "photos", SHOTS)
    write_labels(photos / "lab.csv", SHOTS)
    (photos / SHOTS[0]).write_bytes(b"")
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    for data in (tmp_path / "missing", photos):
        for run in ("runs/a", "empty"):
            cli("train", "corn-moisture", "--data", data, "--run", tmp_path / run, exit_code=2)
            assert set(tmp_path.rglob("*")) == before


def test_wrong_paths_are_named_in_words(cli, colour_photos, colour_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("my notes")
    train = ["train", "corn", "--data", colour_photos, "--run"]
    assert "is empty" in cli(*train, "", exit_code=2).output
    assert "notes.txt is a file" in cli(*train, "notes.txt", exit_code=2).output
    assert "data.labels is lab.csv" in cli(*train, "run", "--set", "data.labels=lab.csv", exit_code=2).output
    assert "not valid TOML" in cli("recipes", "notes.txt", exit_code=2).output
    assert "Errno" not in cli("export", colour_run, "notes.txt/model.pt", exit_code=2).output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.fixture
def trained(cli, tmp_path):
    """A run on shots whose labels lie outside their folder."""
    photos, labels = shoot(tmp_path / "may", SHOTS), write_labels(tmp_path / "may.csv", SHOTS)
    cli("train", "corn-moisture", "--data", photos, "--run", tmp_path / "run", *QUICK, "--set", f"data.labels={labels}")
    return lambda data: json.loads(cli("evaluate", tmp_path / "run", "--data", data, "--json").stdout)


def test_new_photos_with_the_old_names_get_their_own_labels(trained, tmp_path):
    june = shoot(tmp_path / "june", SHOTS, seed=1)
    write_labels(june / "lab.csv", SHOTS, offset=100)
    scores = trained(june)
    assert scores["count"] == len(SHOTS) and scores["bias"] < -90
    assert trained(tmp_path / "may")["count"] == 8


def test_further_shots_of_trained_samples_are_not_scored(trained, tmp_path):
    more = [f"s{sample}_3.png" for sample in range(12)]
    photos = shoot(shutil.copytree(tmp_path / "may", tmp_path / "more"), more, seed=2)
    write_labels(photos / "lab.csv", SHOTS + more)
    assert trained(photos)["count"] == 4 * 3


def test_the_training_label_column_does_not_bind_other_photos(cli, value_run, tmp_path):
    photos = shoot(tmp_path / "may", SHOTS)
    write_labels(photos / "lab.csv", SHOTS)
    cli("train", "corn-moisture", "--data", photos, "--run", tmp_path / "run", *QUICK, "--set", "data.label_column=2")
    cli("evaluate", tmp_path / "run", "--data", value_run[1])
    june = shoot(tmp_path / "june", SHOTS, seed=1)
    (june / "lab.csv").write_text("Photo,Weight,Moisture\n" + "".join(f"{name},500,12\n" for name in SHOTS))
    assert json.loads(cli("evaluate", tmp_path / "run", "--data", june, "--json").stdout)["mae"] < 50


def test_records_are_not_packed_over_the_photos(cli, colour_photos, tmp_path):
    photos = shutil.copytree(colour_photos, tmp_path / "photos")
    assert "another folder" in cli("pack", photos, photos, exit_code=2).output
    cli("pack", photos, photos / "records")


def test_ctrl_c_is_not_a_failed_check(cli, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("torchcorn.recipe.files.bundled_recipes", interrupt)
    cli("recipes", exit_code=130)
