import gzip
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.records.making import flipped, framed, pictures, raw_records, write
from tests.records.reading import everything, opened
from torchcorn.errors import InputError
from torchcorn.records.format import framing, shards
from torchcorn.records.format.examples import read_examples

IMAGES = pictures(6, (64, 64, 3))
only_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits, or changes an open file")


def run_limited(limit, value, code, *arguments):
    prelude = f"""
import resource, sys, numpy as np
from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.sources.locate import find_files
from torchcorn.records.layouts.options import Options
resource.setrlimit(resource.{limit}, ({value}, {value}))
records = ImageRecords(find_files(sys.argv[1]), Options())
order = np.random.default_rng(0).permutation(len(records))
"""
    result = subprocess.run([sys.executable, "-c", prelude + code, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@only_posix
@pytest.mark.parametrize(
    ("count", "compress"), [(300, bytes), pytest.param(3000, gzip.compress, marks=pytest.mark.slow)]
)
def test_many_shards_under_a_low_open_file_limit(tmp_path, count, compress):
    for shard in range(count):
        records = [{"label": shard, "img_raw": shard.to_bytes(2) + bytes([row] * 7)} for row in range(2)]
        write(tmp_path / f"a.tfrecord-{shard:05}-of-{count:05}", records, compress)
    code = """
pixels = records.read(order).reshape(-1, 9).astype(int)
numbers = pixels[:, 0] * 512 + pixels[:, 1] * 2 + pixels[:, 2]
print((numbers == order).sum(), (records.labels[order] == order // 2).sum())
"""
    assert run_limited("RLIMIT_NOFILE", 32, code, tmp_path) == f"{2 * count} {2 * count}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits all private memory")
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_set_larger_than_the_memory_allowed(tmp_path, compress, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    images = pictures(100, (128, 128, 3))
    block = compress(framed(raw_records(images)))
    with (tmp_path / "a.tfrecords").open("wb") as file:
        file.writelines([block] * 250)  # 1.2 GB
    code = "print(sum(int(records.read(part)[:, 0, 0, 0].sum()) for part in np.split(order, 250)))"
    assert run_limited("RLIMIT_DATA", 300 * 2**20, code, tmp_path) == str(250 * images[:, 0, 0, 0].sum())
    (tmp_path / "a.tfrecords").unlink()


@only_posix
@pytest.mark.parametrize("read_before", [False, True])
def test_a_file_that_changes_under_an_open_set(tmp_path, read_before):
    path = write(tmp_path / "a.tfrecords", raw_records(IMAGES))
    records = opened(path)
    if read_before:
        everything(records)
    write(path, raw_records(IMAGES[::-1]))
    with pytest.raises(InputError, match=r"record 0 .* checksum mismatch"):
        everything(records)
    write(path, raw_records(IMAGES[:1]))
    with pytest.raises(InputError, match="changed or removed after it was opened"):
        records.read_one(5)
    assert np.array_equal(everything(opened(path)), IMAGES[:1])


def test_checks_can_be_switched_off(tmp_path):
    path = tmp_path / "a.tfrecords"
    path.write_bytes(flipped(framed(raw_records(IMAGES)), 1000))
    assert (everything(opened(path, verify=False)) != IMAGES).sum() == 1


def test_the_fingerprint_follows_the_records_alone(tmp_path):
    records = raw_records(IMAGES)
    whole = opened(write(tmp_path / "a.tfrecords", records)).shards
    parts = [write(tmp_path / "x" / "a.gz", records[:2], gzip.compress), write(tmp_path / "empty.tfrecords", [])]
    split = opened([*parts, write(tmp_path / "y" / "a.gz", records[2:])]).shards
    assert whole.fingerprint() == split.fingerprint()
    assert whole.fingerprint() != opened(write(tmp_path / "b.tfrecords", records[::-1])).shards.fingerprint()
    assert split.place(3) == f"{tmp_path / 'y' / 'a.gz'}, record 1 (byte {len(framed(records[:1])):,})"


@pytest.mark.parametrize("reader", ["opening", "read_examples", "batch"])
def test_a_file_cut_short_in_the_middle_of_a_read_gives_an_error(tmp_path, monkeypatch, reader):
    path = write(tmp_path / "a.tfrecords", raw_records(IMAGES))
    records, examples = opened(path), read_examples(path)
    monkeypatch.setattr(framing, "_CHUNK_BYTES", 1)
    next(examples)
    read_at = shards._read_at
    monkeypatch.setattr(shards, "_read_at", lambda *place: (read_at(*place), os.truncate(path, 100))[0])
    with pytest.raises(InputError, match="changed or removed"):
        if reader == "opening":
            shards.Shards(records.shards.files, True, lambda _: os.truncate(path, 100))
        elif reader == "read_examples":
            os.truncate(path, 100)
            next(examples)
        else:
            everything(records)


def test_records_on_both_sides_of_each_read_window(tmp_path, monkeypatch):
    path = write(tmp_path / "a.tfrecords", raw_records(IMAGES))
    size = path.stat().st_size // len(IMAGES)
    for window in (1, size - 1, size, size + 11, size + 12, 2 * size + 1):
        monkeypatch.setattr(framing, "_CHUNK_BYTES", window)
        records = opened(path)
        assert np.array_equal(everything(records), IMAGES)
        assert records.shards.place(5).endswith(f"(byte {5 * size:,})")


def test_inflating_many_shards_lists_no_folder_again_and_again(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"a-{n:02}-of-20.gz", raw_records(pictures(1)), gzip.compress) for n in range(20)]
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert len(opened(paths)) == 20 and len(listed) < 10
