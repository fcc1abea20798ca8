import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.packing.making import class_folders, names, photos
from torchcorn import pack
from torchcorn.packing.pack import same_photos
from torchcorn.packing.shots import read_origins
from torchcorn.records.layouts.manifest import read_manifest, read_names

RELEASED = Path(__file__).parents[1] / "fixtures/release-0.1.0/records"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("measured", [False, True])
def test_added_photos_move_no_other_and_make_up_the_shares(tmp_path, seed, measured):
    source, out, before = tmp_path / "photos", tmp_path / "out", {}
    for count in (20, 22, 40):
        labels = [n * 7 % 40 + 0.5 if measured else n % 2 for n in range(count)]
        photos(source, *(f"{label}/S{n}_{k}.png" for n, label in enumerate(labels) for k in (1, 2)))
        pack(source, out, size=4, seed=seed, validation=0.1)
        assert all(before[split] <= names(out)[split] for split in before)
        before = names(out)
    assert {split: len(found) for split, found in before.items()} == {"train": 48, "validation": 8, "test": 24}


def test_a_renamed_photo_keeps_its_split_until_another_split_is_asked_for(tmp_path):
    source, out = class_folders(tmp_path / "photos"), tmp_path / "out"
    pack(source, out, size=4)
    tested = set(read_origins(out, "test").digests)
    for photo in list(source.rglob("*.png")):
        photo.rename(photo.with_stem(str(99 - int(photo.stem))))
    pack(source, out, size=6)
    assert set(read_origins(out, "test").digests) == tested
    pack(source, out, size=6, seed=1)
    assert set(read_origins(out, "test").digests) != tested


def test_what_a_model_trained_on_stays_in_training_with_its_sample(tmp_path):
    source = photos(tmp_path / "photos", *(f"{n % 2}/S{n}_{k}.png" for n in range(20) for k in (1, 2)))
    files = [source / f"{n % 2}/S{n}_1.png" for n in range(14)]
    seen = {int.from_bytes(hashlib.sha256(file.read_bytes()).digest()[:8], "little") for file in files}
    pack(source, tmp_path / "out", size=4, earlier_split=lambda pixels, digest: "train" * (digest in seen))
    assert set(read_origins(tmp_path / "out", "test").samples) == {f"{n % 2}/S{n}" for n in range(14, 20)}
    assert list(pack(source, tmp_path / "all", size=4, earlier_split=lambda *_: "train").splits) == ["train"]


def test_few_samples_can_go_without_a_test_split(tmp_path):
    source = photos(tmp_path / "photos", *(f"{n}.5/S{n}_{k}.png" for n in range(10) for k in (1, 2)))
    assert list(pack(source, tmp_path / "a", size=4, test_above=10).splits) == ["train"]
    assert list(pack(source, tmp_path / "b", size=4, test_above=9).splits) == ["train", "test"]


def test_the_same_photos_are_known_in_another_pack(tmp_path):
    source, first, second = class_folders(tmp_path / "photos"), tmp_path / "first", tmp_path / "second"
    pack(source, first, size=4)
    (source / "a/0.png").rename(source / "a/other.png")
    pack(source, second, size=4, test=0)
    assert same_photos(first, second)
    (source / "a/other.png").rename(source / "b/other.png")
    pack(source, second, size=4, test=0)
    assert not same_photos(first, second)


def test_version_1_gives_the_groups_that_it_was_split_by(tmp_path):
    assert read_manifest(RELEASED).version == 1
    assert read_origins(RELEASED, "train").lots == read_names(RELEASED, "train")
    grouped = shutil.copytree(RELEASED, tmp_path / "records")
    stored = json.loads((grouped / "manifest.json").read_bytes())
    (grouped / "manifest.json").write_text(json.dumps(stored | {"group": "^(.*)/"}))
    assert set(read_origins(grouped, "train").samples) == set(stored["classes"])


def test_a_version_1_pack_keeps_its_split_when_packed_again(tmp_path):
    out = shutil.copytree(RELEASED, tmp_path / "records")
    before = names(out)
    added = [f"{name}/{number}.png" for name in read_manifest(out).classes for number in range(3)]
    assert pack(photos(tmp_path / "photos", *set.union(*before.values()), *added), out, size=4).version == 2
    assert all(before[split] <= names(out)[split] for split in before)


@pytest.mark.parametrize("step", ["write_spool", "write_records", "write_manifest"])
def test_a_full_disk_names_the_folder_that_was_given(tmp_path, monkeypatch, step):
    def fail(path, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device", *[str(path)] * (step == "write_records"))

    monkeypatch.setitem(pack.__globals__, step, fail)
    with pytest.raises(OSError, match="No space") as raised:
        pack(class_folders(tmp_path / "photos"), tmp_path / "out", size=4)
    assert raised.value.filename == str(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
