import shutil
from pathlib import Path

import pytest

from tests.packing.making import class_folders, contents
from torchcorn import InputError, pack
from torchcorn.packing.staging import staged


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "photos")


def test_packing_again_leaves_no_stale_files_and_keeps_the_users(source, tmp_path):
    out = tmp_path / "records"
    pack(source, out, size=4, shards=3, validation=0.2)
    (out / "mine.tfrecords").write_bytes(b"mine")
    pack(source, out, size=4, test=0)
    assert set(contents(out)) == {
        "manifest.json",
        "train.tfrecords",
        "train.names.json",
        "train.samples.json",
        "mine.tfrecords",
    }


@pytest.mark.parametrize("name", ["train.tfrecords", "test.tfrecords", "manifest.json", "test.names.json"])
def test_files_that_pack_did_not_write_are_never_replaced(source, tmp_path, name):
    out = tmp_path / "records"
    out.mkdir()
    (out / name).write_bytes(b"{}")
    with pytest.raises(InputError, match=name):
        pack(source, out, size=4)
    assert contents(out) == {name: b"{}"}


@pytest.mark.parametrize("failing_move", range(9))
def test_an_interrupted_swap_never_mixes_two_packs(source, tmp_path, monkeypatch, failing_move):
    out = tmp_path / "records"
    pack(source, out, size=4)
    pack(source, tmp_path / "next", size=5, seed=1)
    before, after = contents(out), contents(tmp_path / "next")
    replace, moves = Path.replace, iter(range(100))

    def interrupted(path, target):
        # What a kill at this moment would leave behind.
        present = {file.name: file.read_bytes() for file in out.iterdir() if file.is_file()}
        assert "manifest.json" in present
        assert present.items() <= before.items() or present.items() <= after.items()
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pack(source, out, size=5, seed=1)
    assert contents(out) == before


def test_a_second_pack_into_one_folder_is_refused(source, tmp_path):
    with staged(tmp_path / "records") as folder:
        (folder / "first").touch()
        with pytest.raises(InputError, match="Another process"):
            pack(source, tmp_path / "records")
    assert set(contents(tmp_path / "records")) == {"first"}


def test_what_a_killed_pack_left_is_cleared(source, tmp_path):
    shutil.copytree(source, tmp_path / ".records.partial" / "new")
    pack(source, tmp_path / "records", size=4, test=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["photos", "records"]
    assert len(contents(tmp_path / "records")) == 4
