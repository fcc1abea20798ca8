import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.packing.making import class_folders, contents, names, noise, photos, records
from torchcorn import InputError, pack
from torchcorn.packing.kinds import source_stamp
from torchcorn.records.layouts.manifest import read_manifest, read_names
from torchcorn.records.photos import Resize, load_photo


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "records"


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "png"}, {"shards": 3}, {"gzip": True, "shards": 2}, {"one_hot": True}, {"shards": 50}]
)
def test_tensorflow_reads_every_photo_once_with_its_label(source, out, options):
    import tensorflow as tf

    manifest = pack(source, out, size=12, validation=0.2, **options)
    assert manifest == read_manifest(out)
    counts = {name: split.class_counts for name, split in manifest.splits.items()}
    assert counts == {"train": (5, 5), "validation": (2, 2), "test": (3, 3)}
    assert len(set.union(*names(out).values())) == 20
    for split in manifest.splits:
        for name, (image, label) in zip(read_names(out, split), records(out, split), strict=True):
            pixels = tf.io.decode_png(image).numpy().tobytes() if "encoding" in options else image
            assert pixels == noise(name).tobytes()
            number = "ab".index(name[0])
            assert label == ([1 - number, number] if "one_hot" in options else [number])


def test_jpeg_records_are_close_to_the_pixels(source, out):
    import tensorflow as tf

    pack(source, out, size=12, encoding="jpeg")
    for name, (image, _) in zip(read_names(out, "test"), records(out, "test"), strict=True):
        assert np.abs(tf.io.decode_jpeg(image).numpy().astype(int) - noise(name)).mean() < 6


def test_the_tfrecord_package_reads_our_records(source, out):
    pack(source, out, size=12)
    script = (
        "import json, sys; from tfrecord.reader import tfrecord_loader as load\n"
        "rows = load(sys.argv[1], None, {'img_raw': 'byte', 'label': 'int'})\n"
        "print(json.dumps([[bytes(row['img_raw']).hex(), int(row['label'][0])] for row in rows]))"
    )
    read = json.loads(subprocess.check_output([sys.executable, "-c", script, out / "train.tfrecords"]))
    assert read == [[noise(name).tobytes().hex(), "ab".index(name[0])] for name in read_names(out, "train")]


@pytest.mark.parametrize("filter", ["nearest", "bicubic"])
def test_original_mode_gives_the_original_scripts_file(tmp_path, out, filter):
    import tensorflow as tf

    classes = ["13", "11.8", "30.6"]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    expected = {"train": [], "test": []}
    for label, name in enumerate(classes):
        folder = tmp_path / "photos" / name
        folder.mkdir(parents=True)
        for number in range(7 + label):
            Image.fromarray(noise((name, number), 90, 120)).save(folder / f"{number}.jpg", exif=exif)
        files = os.listdir(folder)  # noqa: PTH208
        for number, file in enumerate(files):
            with Image.open(folder / file) as image:
                pixels = image.resize((16, 16), Image.Resampling[filter.upper()]).tobytes()
            expected["train" if number < int(len(files) * 0.7) else "test"].append((pixels, [label]))

    pack(tmp_path / "photos", out, size=16, original=True, classes=classes, filter=filter)
    for split, rows in expected.items():
        assert records(out, split) == rows
        with tf.io.TFRecordWriter(str(tmp_path / split)) as writer:
            for pixels, label in rows:
                # Protobuf leaves the order of a map open, so each entry is serialized alone.
                entries = (
                    {"img_raw": tf.train.Feature(bytes_list=tf.train.BytesList(value=[pixels]))},
                    {"label": tf.train.Feature(int64_list=tf.train.Int64List(value=label))},
                )
                features = b"".join(tf.train.Features(feature=entry).SerializeToString() for entry in entries)
                writer.write(bytes([10, len(features) % 128 + 128, len(features) // 128]) + features)
        assert (out / f"{split}.tfrecords").read_bytes() == (tmp_path / split).read_bytes()


@pytest.mark.parametrize("options", [{}, {"gzip": True, "encoding": "jpeg"}])
def test_the_bytes_depend_on_the_photos_and_the_seed_alone(source, tmp_path, options):
    elsewhere = photos(
        tmp_path / "elsewhere", *(f"{name}/{number}.png" for name in "ba" for number in range(9, -1, -1))
    )
    pack(source, tmp_path / "first", **options)
    pack(elsewhere, tmp_path / "second", **options)
    pack(source, tmp_path / "third", seed=1, **options)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert names(tmp_path / "first") != names(tmp_path / "third")


def test_a_models_resize_settings_can_be_given_whole(source, out):
    resize = Resize(5, 7, 1, "pad", "nearest", draft=False)
    assert pack(source, out, resize=resize).resize == resize
    expected = [load_photo(source / name, resize).tobytes() for name in read_names(out, "test")]
    assert [image for image, _ in records(out, "test")] == expected


def test_records_are_not_sorted_by_class(source, out):
    pack(source, out, size=4)
    classes = [name[0] for name in read_names(out, "train")]
    assert classes != sorted(classes)


def test_litter_is_never_a_class_or_a_photo(source, out):
    photos(source, "__MACOSX/a/x.png", ".ipynb_checkpoints/x.png", "a/.ipynb_checkpoints/x.png", "a/deeper/x.png")
    for name in ("Thumbs.db", "a/Thumbs.db", "a/.DS_Store", "a/._0.png", "b/notes.txt", "README.txt"):
        (source / name).write_bytes(b"See 0.png for an example")
    manifest = pack(source, out, size=4, test=0)
    assert manifest.classes == ("a", "b")
    assert manifest.splits["train"].class_counts == (11, 10)


def test_bad_files_are_all_named_and_nothing_is_written(source, out, cli):
    Image.fromarray(noise(0, 64, 64)).save(source / "a/half.jpg")
    (source / "a/half.jpg").write_bytes((source / "a/half.jpg").read_bytes()[:1500])
    (source / "a/empty.jpg").touch()
    (source / "b/layers.psd").write_bytes(b"8BPS")
    for arguments, exit_code in (([], 2), (["--skip-bad"], 0)):
        assert list(source.parent.iterdir()) == [source]
        result = cli("pack", source, out, *arguments, exit_code=exit_code)
        assert all(name in result.stderr for name in ("half.jpg", "empty.jpg", "layers.psd"))
    assert sum(map(len, names(out).values())) == 20


def test_a_class_of_unreadable_files_is_dropped_by_name(source, out, caplog):
    (source / "aa").mkdir()
    (source / "aa/0.jpg").touch()
    assert pack(source, out, size=4, skip_bad=True).classes == ("a", "b")
    assert "no readable photo (1, left out):\n  aa" in caplog.text


@pytest.mark.parametrize(
    "classes", [("1", "2", "10"), ("9%", "11,8", "13"), ("-2", "0", "11.8"), ("10", "9", "Z", "a b", "玉米")]
)
def test_class_order(tmp_path, out, classes):
    assert pack(class_folders(tmp_path / "photos", classes, 3), out, size=4).classes == classes


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["train", "test"], ["train", "test"]),
        (["Train", "val"], ["train", "test"]),
        (["training", "valid", "testing"], ["train", "validation", "test"]),
        (["test"], ["test"]),
    ],
)
@pytest.mark.parametrize("test", [0, 0.3])
def test_a_sources_own_split_is_kept(tmp_path, out, folders, splits, test):
    given = {
        split: {f"{folder}/{name}/{number}.png" for name in "ab" for number in range(3)}
        for folder, split in zip(folders, splits, strict=True)
    }
    pack(photos(tmp_path / "photos", *set.union(*given.values())), out, size=4, test=test)
    assert names(out) == given


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/{}", "seg_test/{}"),
        ("TrainData/{}", "EvalData/{}"),
        ("01 trainset/{}", "val2017/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_folders_that_are_plainly_splits_are_no_classes(tmp_path, out, train, test):
    given = {
        split: {f"{folder.format(name)}/{number}.png" for name in "ab" for number in range(2)}
        for split, folder in (("train", train), ("test", test))
    }
    assert pack(photos(tmp_path / "photos", *set.union(*given.values())), out, size=4).classes == ("a", "b")
    assert names(out) == given


def test_folds_are_asked_about(tmp_path, out):
    with pytest.raises(InputError, match=r"fold1, fold2 .* look like splits"):
        pack(class_folders(tmp_path / "photos", ["fold1/a", "fold1/b", "fold2/a", "fold2/b"], 2), out)


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("freight_train", "pug", "test_tube"), ("bullet train", "steam train")]
)
def test_train_can_be_a_class(tmp_path, out, classes):
    assert pack(class_folders(tmp_path / "photos", classes, 3), out, size=4).classes == classes


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses such names")
def test_a_newline_in_a_name_is_only_a_letter(source, out):
    photos(source, "a/two\nlines_1.png", "a/two\nlines_2.png", "c\nd/0.png", "c\nd/1.png")
    assert pack(source, out, size=4, group="^.+$").classes == ("a", "b", "c\nd")
    assert pack(source, out, size=4).classes == ("a", "b", "c\nd")
    assert "a/two\nlines_1.png" in set.union(*names(out).values())


def test_a_class_that_only_the_test_split_has_is_named(tmp_path, out):
    with pytest.raises(InputError, match="no photos for training: dnet"):
        pack(photos(tmp_path / "photos", "train/dent/0.png", "train/flint/0.png", "test/dnet/0.png"), out)


@pytest.mark.parametrize("seed", range(5))
def test_copies_and_groups_never_straddle_a_split(tmp_path, out, seed):
    source = photos(tmp_path / "photos", *(f"{c}/s{s}_{shot}.png" for c in "ab" for s in range(12) for shot in "01"))
    shutil.copy(source / "a/s0_0.png", source / "a/s1_2.png")
    Image.fromarray(noise("b/s1_0.png")).save(source / "b/s2_2.bmp")
    pack(source, out, size=12, seed=seed, validation=0.2)
    for found in names(out).values():
        assert ("a/s0_0.png" in found) == ("a/s1_2.png" in found)
        assert ("b/s1_0.png" in found) == ("b/s2_2.bmp" in found)
    pack(source, out, size=12, seed=seed, validation=0.2, group="^[^_]+")
    samples = [{name[2:].split("_")[0] for name in found} for found in names(out).values()]
    assert len(samples) == 3
    assert sum(map(len, samples)) == 12
    assert any({"s0", "s1", "s2"} <= found for found in samples)


def test_empty_and_single_photo_classes_are_named(source, out):
    (source / "hollow").mkdir()
    with pytest.raises(InputError, match="hollow"):
        pack(source, out)
    photos(source, "hollow/only.png")
    with pytest.raises(InputError, match="only one distinct photo: hollow"):
        pack(source, out)
    assert pack(source, out, size=4, test=0).splits["train"].class_counts == (10, 10, 1)


def test_a_single_class_packs_only_unsplit(tmp_path, out):
    source = photos(tmp_path / "photos", "a/0.png")
    with pytest.raises(InputError, match="only one class"):
        pack(source, out)
    assert list(pack(source, out, test=0).splits) == ["train"]


def test_records_may_go_inside_the_source(source):
    assert pack(source, source / "records", size=4) == pack(source, source / "records", size=4)
    assert pack(source, source.parent / "other", size=4).classes == ("a", "b")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_spelled_out(source, out):
    (source / "b").rename(source / os.fsdecode(b"ma\xefs"))
    assert pack(source, out, size=4).classes == ("a", "ma\\xefs")
    photos(source, "x.png", "y.png")
    (source / "x.png").rename(source / os.fsdecode(b"a/caf\xe8.png"))
    (source / "y.png").rename(source / os.fsdecode(b"a/caf\xe9.png"))
    pack(source, out := out.with_name(os.fsdecode(b"r\xe9cords")), size=4, test=0)
    assert {"a/caf\\xe8.png", "a/caf\\xe9.png"} <= names(out)["train"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "0"], "--size"),
        (["--size", "big"], "HEIGHTxWIDTH"),
        (["--size", "99999"], "4096"),
        (["--test", "30"], "less than 1"),
        (["--test", "nan"], "less than 1"),
        (["--shards", "0"], "--shards"),
        (["--group", "("], "not a regular expression"),
        (["--group", "_"], "finds nothing in a/0.png"),
        (["--group", "png"], "only one photo or group: a, b"),
        (["--classes", "a"], "lacks b"),
        (["--classes", "a,b,a"], "twice"),
        (["--labels", "absent.csv"], "absent.csv does not exist"),
        (["--original", "--validation", "0.1"], "--original"),
    ],
)
def test_bad_options(source, out, cli, arguments, message):
    assert message in cli("pack", source, out, *arguments, exit_code=2).stderr
    assert not out.exists()


def test_bad_sources(source, out, cli):
    assert "does not exist" in cli("pack", source / "absent", out, exit_code=2).stderr
    assert "is a file" in cli("pack", source / "a/0.png", out, exit_code=2).stderr
    assert "no class folders" in cli("pack", source / "a", out, exit_code=2).stderr
    assert "is a file" in cli("pack", source, source / "a/0.png", exit_code=2).stderr


def test_the_command_prints_a_table_or_json(source, out, cli):
    assert cli("pack", source, out, "--classes", "b,a").stdout.splitlines()[1].split() == ["0", "b", "7", "3"]
    result = json.loads(cli("pack", source, out, "--size", "6x8", "--channels", "1", "--json").stdout)
    assert (result["shape"], result["classes"], result["splits"]["test"]["count"]) == ([6, 8, 1], ["a", "b"], 6)


def test_packing_imports_no_torch(source, out):
    script = "import sys, torchcorn; torchcorn.pack(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, source, out], check=True)


def test_the_stamp_follows_what_pack_reads(source):
    stamps = [source_stamp(source)]
    (source / "a/.DS_Store").touch()
    assert source_stamp(source.rename(source.with_name("moved"))) == stamps[0]
    source.with_name("moved").rename(source)
    for change in (
        lambda: os.utime(source / "a/0.png", (1, 1)),
        lambda: (source / "a/1.png").rename(source / "b/11.png"),
        lambda: (source / "a/2.png").unlink(),
        lambda: (source / "labels.csv").write_text("0.png,1"),
    ):
        change()
        stamps.append(source_stamp(source))
    assert len(set(stamps)) == len(stamps)


@pytest.mark.slow
def test_real_photos_split_70_30_with_no_copy_across(shared_data, out):
    manifest = pack(shared_data / "corn-varieties", out)
    assert manifest.splits["test"].class_counts == (105, 105, 105)
    train, test = ({image for image, _ in records(out, split)} for split in ("train", "test"))
    assert len(train) + len(test) == len(train | test) == 1046
