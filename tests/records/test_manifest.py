import json

import pytest

from torchcorn import InputError
from torchcorn.records.layouts.manifest import Manifest, Split, read_manifest, read_names, write_manifest, write_names
from torchcorn.records.photos import Resize

STORED = {
    "format": "torchcorn-records",
    "version": 1,
    "classes": ["11.8", "玉米"],
    "shape": [4, 6, 3],
    "resize": {
        "height": 4,
        "width": 6,
        "channels": 3,
        "fit": "pad",
        "filter": "bicubic",
        "draft": True,
        "upright": True,
    },
    "encoding": "raw",
    "one_hot": False,
    "gzip": False,
    "group": None,
    "splits": {"train": {"files": ["train.tfrecords"], "count": 3, "class_counts": [1, 2]}},
}


def test_version_2_is_written_and_read(tmp_path):
    splits = {"train": Split(("train.tfrecords",), 3, (1, 2))}
    resize = Resize(4, 6, fit="pad", draft=True)
    manifest = Manifest(classes=("11.8", "玉米"), shape=(4, 6, 3), resize=resize, splits=splits)
    write_manifest(tmp_path, manifest)
    added = {"group_column": None, "samples_from": None, "quantity": None}
    added |= {"version": 2, "shares": {"test": 0.3, "validation": 0, "seed": 0}}
    assert json.loads((tmp_path / "manifest.json").read_bytes()) == STORED | added
    assert read_manifest(tmp_path) == manifest


def test_no_manifest_or_another_programs(tmp_path):
    assert read_manifest(tmp_path) is None
    (tmp_path / "manifest.json").write_text('{"version": 7, "name": "an app"}')
    assert read_manifest(tmp_path) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format": "torchcorn-records", "version": 3}), "version 3.*Upgrade"),
        (json.dumps(STORED)[:80], "damaged"),
        (json.dumps(STORED | {"shape": [4, 0, 3]}), "damaged"),
        (json.dumps(STORED).replace("train.tfrecords", "../train.tfrecords"), "damaged"),
        (json.dumps(STORED).replace("train.tfrecords", "thesis.docx"), "damaged"),
    ],
    ids=["newer", "cut", "shape", "outside", "no records"],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path)


def test_names(tmp_path):
    assert read_names(tmp_path, "test") is None
    write_names(tmp_path, "test", ['a/"1"\n.jpg', "玉米/2.jpg"])
    assert read_names(tmp_path, "test") == ['a/"1"\n.jpg', "玉米/2.jpg"]
