import csv
import io
import json
import shutil
import sys

import pytest

import torchcorn
from tests.helpers import TINY, make_photos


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
