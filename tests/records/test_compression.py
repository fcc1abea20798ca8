import gzip
import os
import time
import zlib

import numpy as np
import pytest

from tests.records.making import framed, pictures, raw_records, write
from tests.records.reading import everything, opened
from torchcorn.errors import InputError
from torchcorn.records.sources import cache as copies
from torchcorn.records.sources import compression

IMAGES = pictures(40, (40, 40, 3))


def in_two_members(data):
    return gzip.compress(data[:1001]) + gzip.compress(data[1001:])


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress, in_two_members])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.record.gz", "a.tfrecord-00000-of-00001", "no-suffix"])
def test_the_bytes_decide_and_nothing_is_written_beside_the_data(tmp_path, compress, name):
    write(tmp_path / name, raw_records(IMAGES), compress)
    tmp_path.chmod(0o555)
    assert np.array_equal(everything(opened(tmp_path)), IMAGES)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_file_is_inflated_once_and_again_when_it_changes(tmp_path):
    def stored(data):
        return gzip.compress(data, compresslevel=0)

    path = write(tmp_path / "a.gz", raw_records(IMAGES), stored)
    copy = opened(path).shards.files[0].path
    made, before = copy.stat().st_mtime_ns, path.stat()
    assert opened(path).shards.files[0].path.stat().st_mtime_ns == made

    write(tmp_path / "b.gz", raw_records(IMAGES[::-1]), stored).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert np.array_equal(everything(opened(path)), IMAGES[::-1])


def test_a_copy_that_was_cut_is_made_again(tmp_path):
    path = write(tmp_path / "a.gz", raw_records(IMAGES), gzip.compress)
    opened(path).shards.files[0].path.write_bytes(framed(raw_records(IMAGES[:2])))
    assert len(opened(path)) == len(IMAGES)


def test_inflating_stops_at_the_limit_and_leaves_nothing(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(compression, "FREE_INFLATED_BYTES", 2**16)
    assert len(opened(write(tmp_path / "real.gz", raw_records(IMAGES), gzip.compress))) == len(IMAGES)
    bomb = write(tmp_path / "bomb.gz", [{"label": 0, "img_raw": bytes(2**20)}] * 10, gzip.compress)
    with pytest.raises(InputError, match=r"bomb\.gz, record \d .* over the limit"):
        opened(bomb)
    assert sum(path.stat().st_size for path in cache.rglob("*")) < 2**20


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gz", raw_records(IMAGES), gzip.compress)
    monkeypatch.setenv("TORCHCORN_CACHE", str(path / "below-a-file"))
    with pytest.raises(InputError, match="Set TORCHCORN_CACHE"):
        opened(path)


def test_copies_unused_for_a_month_are_removed(tmp_path):
    paths = [write(tmp_path / f"{name}.gz", raw_records(IMAGES), gzip.compress) for name in "abc"]
    unused, used = (opened(path).shards.files[0].path for path in paths[:2])
    for stamp in unused.parent.glob(".*.stamp"):
        os.utime(stamp, (time.time() - 31 * 86_400,) * 2)
    opened(paths[1])
    copies._remove_unused.cache_clear()  # as in a new process
    opened(paths[2])
    assert used.exists() and not unused.exists()
