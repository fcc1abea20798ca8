import shutil

import numpy as np
import pytest

from torchcorn.errors import InputError
from torchcorn.tf_files.bundle import data_file, read_bundle, write_bundle
from torchcorn.tf_files.messages import message_class
from torchcorn.tf_files.saver import find_prefix, state_text
from torchcorn.tf_files.table import decode_table, encode_table


@pytest.fixture
def prefix(golden, tmp_path):
    shutil.copytree(golden, tmp_path / "copy")
    return tmp_path / "copy" / "model-10"


def test_reads_what_tensorflow_recorded(golden):
    tensors, recording = read_bundle(golden / "model-10"), np.load(golden / "run.npz")
    names = [key.removeprefix("step10/weights/") for key in recording if key.startswith("step10/weights/")]
    assert len(names) == 8
    for name in names:
        np.testing.assert_array_equal(tensors[name], recording[f"step10/weights/{name}"])
        np.testing.assert_array_equal(tensors[f"{name}/ExponentialMovingAverage"], recording[f"step10/ema/{name}"])
    assert tensors["Variable"] == 10


def test_writes_the_data_file_that_tensorflow_wrote(golden, tmp_path):
    write_bundle(tmp_path / "model", read_bundle(golden / "model-10"))
    assert data_file(tmp_path / "model").read_bytes() == data_file(golden / "model-10").read_bytes()
    assert decode_table((tmp_path / "model.index").read_bytes()) == decode_table(
        (golden / "model-10.index").read_bytes()
    )


def test_an_index_of_many_blocks(saved):
    assert (saved / "many_blocks" / "model.index").stat().st_size > 3 * 2**18
    tensors = read_bundle(saved / "many_blocks" / "model")
    assert tensors.pop("half").tolist() == [1.5, 2]
    assert [(int(name.split("/")[1]), value) for name, value in tensors.items()] == [(n, n) for n in range(900)]


def test_a_missing_shard_is_named(saved, tmp_path):
    folder = shutil.copytree(saved / "sharded", tmp_path / "copy")
    (folder / "model.data-00001-of-00002").unlink()
    with pytest.raises(InputError, match=r"model.data-00001-of-00002 is missing"):
        read_bundle(folder / "model")


@pytest.mark.parametrize("name", ["", "model", "model.meta"])
def test_the_format_before_bundles_is_found(saved, name):
    assert find_prefix(saved / "single_file" / name) == saved / "single_file" / "model"


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
def test_damage_never_gives_other_numbers(prefix, ending):
    path, random = prefix.with_name(prefix.name + ending), np.random.default_rng(0)
    whole, right, refused = path.read_bytes(), read_bundle(prefix), 0
    for position in random.integers(len(whole), size=150):
        flipped = bytes([whole[position] ^ 1 << random.integers(8)])
        path.write_bytes(whole[:position] + flipped + whole[position + 1 :])
        try:
            np.testing.assert_equal(read_bundle(prefix), right)  # The footer's padding means nothing.
        except InputError as error:
            refused += path.name in str(error)
    assert refused > 135
    for size in (0, 7, *random.integers(len(whole), size=20)):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut short"):
            read_bundle(prefix)


def test_entries_that_lie_under_a_good_checksum(prefix):
    index, random = prefix.with_suffix(".index"), np.random.default_rng(0)
    table, refused = decode_table(index.read_bytes()), 0
    for _ in range(200):
        key = list(table)[random.integers(len(table))]
        value = bytearray(table[key])
        value[random.integers(len(value))] = random.integers(256)
        index.write_bytes(encode_table(table | {key: bytes(value)}))
        try:
            read_bundle(prefix)
        except InputError:
            refused += 1
    assert refused > 150
    huge = message_class("BundleEntry")(dtype=1, shape={"dim": [{"size": 2**40}]}, size=2**42, offset=10**6)
    index.write_bytes(encode_table(table | {b"huge": huge.SerializeToString()}))
    with pytest.raises(InputError, match="cut short"):
        read_bundle(prefix)


def test_tables_round_trip():
    random = np.random.default_rng(0)
    for count in (1, 2, 50):
        table = {random.bytes(random.integers(200)): random.bytes(random.integers(300)) for _ in range(count)}
        assert decode_table(encode_table(table)) == table


def test_a_git_lfs_pointer_is_named(prefix):
    data_file(prefix).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 50492\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read_bundle(prefix)


@pytest.mark.parametrize(
    "name", ["", "checkpoint", "model-10", "model-10.index", "model-10.meta", "model-10.data-00000-of-00001"]
)
def test_any_name_finds_the_checkpoint(golden, name):
    assert find_prefix(golden / name) == golden / "model-10"


@pytest.mark.parametrize("stale", ["/home/old/model-10", r"D:\\corn\\\347\216\211\\model-10", "./logs/model-10"])
def test_the_state_file_decides_even_with_a_stale_path(prefix, stale):
    shutil.copy(prefix.with_suffix(".index"), prefix.with_name("model-20.index"))
    prefix.with_name("checkpoint").write_text(f'model_checkpoint_path: "{stale}"\r\n')
    assert find_prefix(prefix.parent) == prefix


def test_without_a_state_file_the_highest_step_is_taken(tmp_path):
    for name in ("model-9", "model-10"):
        (tmp_path / f"{name}.index").touch()
    assert find_prefix(tmp_path).name == "model-10"
    (tmp_path / "玉米 best.index").touch()
    with pytest.raises(InputError, match="several checkpoints"):
        find_prefix(tmp_path)
    (tmp_path / "checkpoint").write_text(state_text(tmp_path / "玉米 best"))
    assert find_prefix(tmp_path).name == "玉米 best"


def test_absent_files_are_named(prefix, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean .*copy"):
        find_prefix(tmp_path)
    with pytest.raises(InputError, match=r"does not exist.*model-10"):
        find_prefix(prefix.with_name("model"))
    with pytest.raises(InputError, match="not part of a TensorFlow 1 checkpoint"):
        find_prefix(prefix.with_name("run.npz"))
    prefix.with_suffix(".index").unlink()
    for source in (prefix, prefix.parent):
        with pytest.raises(InputError, match=r"model-10\.index is missing"):
            find_prefix(source)
