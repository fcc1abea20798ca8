import gzip
import json

import pytest

from tests.records.making import encoded, framed, pictures, raw_records, write
from tests.records.reading import opened
from torchcorn.errors import InputError
from torchcorn.records.layouts.manifest import Manifest, Split, write_manifest, write_names
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import find_files, find_splits, holds_records

RECORDS = raw_records(pictures(2))


def make(folder, *names):
    return [write(folder / name, RECORDS) for name in names]


def packed(folder, classes=("dry", "wet")):
    shape, splits = (4, 9, 3), {name: Split((f"{name}.tfrecords",), 2) for name in ("train", "test")}
    make(folder, "train.tfrecords", "test.tfrecords")
    write_manifest(folder, Manifest(classes=classes, shape=shape, resize=Resize(*shape, fit="pad"), splits=splits))
    write_names(folder, "test", ["dry/a.jpg", "wet/b.jpg"])
    return folder


def tfds(folder):
    splits = [{"name": "train", "shardLengths": ["2", "2"]}, {"name": "test", "shardLengths": ["2"]}]
    records = [{"image": encoded(image), "label": 0, "fine": 1} for image in pictures(2)]
    for name in "train.tfrecord-00000-of-00002", "train.tfrecord-00001-of-00002", "test.tfrecord-00000-of-00001":
        write(folder / f"test_corn-{name}", records)
    info = {"name": "test_corn", "splits": splits, "supervisedKeys": {"input": "image", "output": "fine"}}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "fine.labels.txt").write_text("dry\r\n玉米\r\n", "utf-8")
    return folder


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.tfrecords"], "validation": ["val.record"], "test": ["test.tfrecord"]},
        {"train": ["cornTrain.tfrec"], "validation": ["corn_dev.tfrec"], "test": ["testdata.tfrecords-000"]},
        {"train": ["training/2.tfrecord", "training/10.tfrecord"], "validation": ["valid/train.tfrecord"]},
        {"train": ["train-00000-of-00002", "train-00001-of-00002"], "validation": ["eval-00000-of-00001"]},
        {"train": ["train.tfrecords"], "validation": ["validation.tfrecords"], "test": ["eval.tfrecords"]},
        {"train": ["contest.tfrecords", "latest.tfrecords", "strain"]},
        {"train": ["corn.tfrecords"], "test": ["corn_test.tfrecords"]},
        {"train": ["a-1-of-2.tfrecord", "a-2-of-2.tfrecord"]},
    ],
)
def test_splits_from_names(tmp_path, splits):
    expected = {split: make(tmp_path / "test", *names) for split, names in splits.items()}
    assert find_splits(tmp_path / "test") == expected


def test_other_files_in_the_folder_are_left_out(tmp_path):
    train = make(tmp_path, "train.tfrecords")
    make(tmp_path, "events.out.tfevents.1", "._train.tfrecords", "old/train.tfrecords", "extra.tfrecords")
    write(tmp_path / "train.tfrecords.gz", RECORDS, gzip.compress)
    for name in "train.tfrecords.index", "model.data-00000-of-00001", "notes", "manifest.json", "dataset_info.json":
        (tmp_path / name).write_text("{}")
    assert find_splits(tmp_path) == {"train": train}


def test_named_files_are_train_whatever_their_names(tmp_path):
    files = make(tmp_path, "test[1].tfrecords", "val.tfrecords")
    (tmp_path / "val.index").write_text("0 1")
    assert find_splits(files[0]) == {"train": files[:1]}
    assert find_splits(str(tmp_path / "*")) == find_splits(files) == {"train": files}


def test_choosing_a_split(tmp_path):
    test = make(tmp_path / "a", "test.tfrecords")
    assert find_files(tmp_path / "a") == test
    make(tmp_path / "b", "corn.tfrecords")
    with pytest.raises(InputError, match="has no test split"):
        find_files(tmp_path / "b", "test")


def test_missing_shards_are_named_and_stop_only_their_split(tmp_path, caplog):
    train = make(tmp_path, "train-00000-of-00004", "train-00002-of-00004")
    test = make(tmp_path, "test-00000-of-00001")
    splits = find_splits(tmp_path)
    assert "train" in splits and splits["test"] == test
    for source in tmp_path, tmp_path / "train-*":
        with pytest.raises(InputError, match="train-00001-of-00004, train-00003-of-00004"):
            find_files(source)
    assert find_files(tmp_path / "train-0000[02]-*") == train
    assert "without train-00001-of-00004" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("a.tfrecords", "no such file"), ("*.tfrecords", "matches no file"), (".", "no TFRecord")]
)
def test_nothing_there(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        find_splits(tmp_path / name)


def test_a_manifest_speaks_for_the_files_that_it_lists(tmp_path):
    packed(tmp_path)
    for records in opened(tmp_path, "test"), opened(tmp_path / "test.tfrecords"):
        assert (records.shape, records.classes, records.resize.fit) == ((4, 9, 3), ("dry", "wet"), "pad")
        assert records.names == ["dry/a.jpg", "wet/b.jpg"]
    stranger = opened(make(tmp_path, "other.tfrecords"))
    assert (stranger.shape, stranger.classes, stranger.resize) == ((6, 6, 3), None, None)


def test_a_manifest_shows_a_cut_between_records_and_a_lost_file(tmp_path):
    (packed(tmp_path) / "train.tfrecords").write_bytes(framed(RECORDS[:1]))
    with pytest.raises(InputError, match=r"ends after 1 records, but manifest\.json lists 2"):
        opened(tmp_path)
    (tmp_path / "test.tfrecords").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of its 1 files: test\.tfrecords"):
        opened(tmp_path, "test")


def test_sets_with_different_classes_do_not_mix(tmp_path):
    folders = [packed(tmp_path / "a"), packed(tmp_path / "b", ("wet", "dry"))]
    with pytest.raises(InputError, match="different classes"):
        opened(folders)
    with pytest.raises(InputError, match=r"several sets of records\. Name one: a, b"):
        opened(tmp_path)


def test_a_tfds_folder(tmp_path):
    version = tfds(tmp_path / "test_corn" / "1.0.0")
    assert {split: len(files) for split, files in find_splits(tmp_path).items()} == {"train": 2, "test": 1}
    records = opened(version.parent)
    assert (records.labels.tolist(), records.classes) == ([1] * 4, ("dry", "玉米"))


def test_records_are_told_from_photos(tmp_path):
    photo = tmp_path / "photos" / "dry" / "a.png"
    photo.parent.mkdir(parents=True)
    photo.write_bytes(encoded(pictures(1)[0]))
    packed(tmp_path / "photos" / "packed")
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist" / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + bytes(99)))
    bare = write(tmp_path / "nested" / "train" / "part-0", RECORDS, gzip.compress)
    assert not any(map(holds_records, [photo, tmp_path / "photos", tmp_path / "mnist", tmp_path / "absent"]))
    assert all(map(holds_records, [bare, tmp_path / "nested", tmp_path / "photos" / "packed", tmp_path / "*.gz"]))


@pytest.mark.parametrize(
    ("key", "stem"), [("image/class/label", "image.class.label"), ("a/b/label", "a-b.label"), ("my-label", "my-label")]
)
def test_tfds_class_names_under_nested_and_odd_keys(tmp_path, key, stem):
    write(tfds(tmp_path) / "test_corn-test.tfrecord-00000-of-00001", [{"image": encoded(pictures(1)[0]), key: 1}] * 2)
    (tmp_path / f"{stem}.labels.txt").write_text("cat\ndog\n")
    assert opened(tmp_path, "test").classes == ("cat", "dog")
