import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.records.making import encoded, flipped, framed, pictures, raw_records, write
from tests.records.test_locate import packed

RECORDS = raw_records(pictures(8), [0, 1, 1, 1, 5, 5, 0, 1])
SIZE = len(framed(RECORDS[:1]))


def test_inspect_counts_features_shapes_and_labels(cli, tmp_path):
    shards = [write(tmp_path / f"a-0000{n}-of-00003", RECORDS, gzip.compress) for n in range(2)]
    result = json.loads(cli("inspect", *shards, "--json").stdout)
    (summary,) = result["sets"]
    assert (result["count"], summary["compression"], summary["missing"]) == (16, "GZIP", ["a-00002-of-00003"])
    assert summary["shapes"] == [{"shape": [6, 6, 3], "count": 16}] and summary["shape_is_assumed"]
    assert {row["label"]: row["count"] for row in summary["labels"]} == {0: 4, 1: 8, 5: 4}
    assert [(row["name"], row["bytes"]) for row in summary["features"]] == [("img_raw", [108, 108]), ("label", None)]
    assert "4x9x3" in cli("inspect", shards[0], "--shape", "4,9,3").stdout


def test_inspect_shows_each_split_and_keeps_names_as_text(cli, tmp_path):
    text = cli("inspect", packed(tmp_path, ("\x1b[2J", "[bold]玉米"))).stdout
    assert "(train)" in text and "(test)" in text and "[bold]玉米" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("records", "shown"),
    [
        ([b"plain text", b"more"], "no tf.train.Example"),
        ([{"fare": 1.5}] * 2, "hold no image"),
        ([{"image": encoded(pictures(1)[0])}] * 2, "PNG, uint8, 6x6x3"),
        (raw_records(pictures(2, (5, 7, 3))), "--shape H,W,C"),
        (raw_records(pictures(2), [11.5, 30.5]), "11.5 to 13.4"),
    ],
)
def test_inspect_and_verify_work_on_any_intact_records(cli, tmp_path, records, shown):
    path = write(tmp_path / "a.tfrecords", records)
    text = cli("inspect", path).stdout
    assert "Records: 2 in 1 file" in text and shown in text
    assert cli("verify", path).stdout.startswith("OK")


def test_the_contact_sheet_shows_every_class(cli, tmp_path):
    colours = {"red": (250, 0, 0), "玉米": (0, 250, 0), "a long name " * 30: (0, 0, 250)}
    labels = ["red"] * 100 + list(colours)
    images = [np.full((6, 6, 3), colours[label], np.uint8) for label in labels]
    cli("inspect", write(tmp_path / "a.tfrecords", raw_records(images, labels)), "--sheet", tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        shown = {colour for count, colour in sheet.getcolors(2**20) if count >= 128 * 128}
    assert shown >= set(colours.values())


def test_bad_input_exits_with_2(cli, tmp_path):
    path = write(tmp_path / "a.tfrecords", RECORDS)
    assert "no such file" in cli("verify", tmp_path / "b", exit_code=2).stderr
    assert "--shape takes" in cli("inspect", path, "--shape", "big", exit_code=2).stderr
    assert ".png" in cli("inspect", path, "--sheet", path, exit_code=2).stderr
    path.write_bytes(flipped(framed(RECORDS), SIZE + 30))
    for command in "inspect", "index":
        assert f"record 1 (byte {SIZE}): checksum mismatch" in cli(command, path, exit_code=2).stderr
    assert list(tmp_path.iterdir()) == [path]


def test_inspect_imports_nothing_heavy(tmp_path):
    path = write(tmp_path / "a.tfrecords", [{"image": encoded(pictures(1)[0]), "label": 0}])
    code = """
import sys
from torchcorn.cli.main import main
main(sys.argv[1:], standalone_mode=False)
print("heavy:", *{"torch", "numba", "matplotlib", "fsspec", "tfrecord"} & set(sys.modules))
"""
    command = [sys.executable, "-c", code, "inspect", path, "--sheet", tmp_path / "sheet.png"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("heavy:\n")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_verify_lists_all_damage(cli, tmp_path, compress):
    data = flipped(flipped(flipped(framed(RECORDS), SIZE + 50), 3 * SIZE + 1), 5 * SIZE + 50)
    (tmp_path / "a-0-of-3").write_bytes(compress(data[:-9]))
    write(tmp_path / "a-1-of-3", RECORDS)
    result = json.loads(cli("verify", tmp_path, "--json", exit_code=1).stdout)
    places = [(fault["record"], fault["offset"]) for fault in result["damage"]]
    assert places == [(record, record * SIZE) for record in (1, 3, 5, 7)] + [(None, None)]
    assert result["damage"][-1]["file"] == "a-2-of-3" and not result["ok"]


def test_verify_checks_every_image_and_the_count(cli, tmp_path):
    files = [encoded(image, "JPEG") for image in pictures(5, (64, 64, 3))]
    files[1], files[3] = files[1][:2000], b"Not found"
    write(tmp_path / "jpeg.tfrecords", [*({"image": file, "label": 0} for file in files), {"label": 0}])
    write(tmp_path / "raw.tfrecords", [*RECORDS, {"img_raw": bytes(36), "label": 0}])
    write(packed(tmp_path / "packed") / "test.tfrecords", RECORDS[:1])
    lines = cli("verify", tmp_path, exit_code=1).stdout.splitlines()
    expected = [
        ("jpeg.tfrecords, record 1 ", "cannot be decoded"),
        ("jpeg.tfrecords, record 3 ", "cannot be decoded"),
        ("jpeg.tfrecords, record 5 ", "lacks the feature 'image'"),
        ("raw.tfrecords, record 8 ", "36 bytes where most have 108"),
        ("test.tfrecords", "manifest.json lists 2"),
    ]
    assert len(lines) == 6 and all(any(file in line and why in line for line in lines) for file, why in expected)


def test_inspect_bins_one_huge_value(cli, tmp_path):
    assert "1e+30 to 1e+30" in cli("inspect", write(tmp_path / "a.tfrecords", raw_records(pictures(1), [1e30]))).stdout


def test_the_sheet_shows_bgr_records_in_their_true_colours(cli, tmp_path):
    path = write(tmp_path / "a.tfrecords", raw_records(np.full((1, 6, 6, 3), (0, 0, 255), np.uint8)))
    cli("inspect", path, "--channel-order", "bgr", "--sheet", tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as sheet:
        assert sheet.getpixel((70, 90)) == (255, 0, 0)


def test_index_writes_offset_and_length(cli, tmp_path):
    records = [{"text": "x" * length} for length in (1, 500, 20)]
    sizes = [len(framed([record])) for record in records]
    for name in "train.tfrecords", "a.tfrecord-00000-of-00001":
        write(tmp_path / name, records)
    cli("index", tmp_path)
    for name in "train.index", "a.tfrecord-00000-of-00001.index":
        assert np.loadtxt(tmp_path / name, int).tolist() == [[sum(sizes[:n]), sizes[n]] for n in range(3)]


def test_index_refuses_what_it_cannot_serve_or_would_destroy(cli, tmp_path):
    assert "GZIP" in cli("index", write(tmp_path / "a.gz", RECORDS, gzip.compress), exit_code=2).stderr
    (tmp_path / "model.index").write_bytes(b"\0checkpoint")
    path = write(tmp_path / "model.tfrecords", RECORDS)
    assert "no record index" in cli("index", path, exit_code=2).stderr
    cli("index", path, "--out", tmp_path / "elsewhere")
    assert (tmp_path / "elsewhere" / "model.index").is_file()
    assert (tmp_path / "model.index").read_bytes() == b"\0checkpoint"
