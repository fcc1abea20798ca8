import gzip
import re
import tracemalloc
import zlib

import numpy as np
import pytest

from tests.records.making import encoded, example, flipped, framed, header, pictures, raw_records, write
from tests.records.reading import everything, opened
from torchcorn.errors import InputError
from torchcorn.records.format import shards
from torchcorn.records.format.checksum import masked_crc32c
from torchcorn.records.format.examples import read_examples
from torchcorn.records.inspection.verify import verify

IMAGES = pictures(3, (2, 2, 3))
RECORDS = raw_records(IMAGES, [3, 1, 2])
DATA = framed(RECORDS)
SIZE = len(DATA) // 3


def test_checksum_of_the_standard_check_string():
    crc = 0xE3069283  # CRC32C of "123456789"
    assert masked_crc32c(b"123456789") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@pytest.mark.parametrize("bits", [None, pytest.param(range(8), marks=pytest.mark.slow)])
def test_any_flipped_bit_is_an_error_at_its_record(tmp_path, bits):
    path, rng = tmp_path / "a.tfrecords", np.random.default_rng(0)
    for position in range(len(DATA)):
        for bit in bits or [int(rng.integers(8))]:
            path.write_bytes(flipped(DATA, position, bit))
            record = position // SIZE
            with pytest.raises(InputError, match=re.escape(f"a.tfrecords, record {record} (byte {record * SIZE})")):
                opened(path)
            assert [(fault.record, fault.offset) for fault in verify(path).damage] == [(record, record * SIZE)]


@pytest.mark.parametrize("labels", [[3, 1, 2], ["b", "c", "d"], [1.0, 2.0, 0.0]])
def test_a_set_too_large_to_check_at_open_never_gives_a_wrong_sample(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(shards, "CHECK_AT_OPEN_BYTES", 0)
    images, rng = pictures(60, (2, 2, 3)), np.random.default_rng(1)
    path = write(tmp_path / "a.tfrecords", raw_records(images, labels * 20))
    data, truth = path.read_bytes(), opened(path)
    size, opened_anyway = len(data) // 60, 0
    for position in range(41 * size, 42 * size):
        path.write_bytes(flipped(data, position, int(rng.integers(8))))
        with pytest.raises(InputError, match="record 41 "):
            records = opened(path)
            opened_anyway += 1
            others = np.delete(np.arange(60), 41)
            assert np.array_equal(records.read(others), images[others])
            assert np.array_equal(records.labels[others], truth.labels[others])
            assert (records.classes, records.labels.dtype) == (truth.classes, truth.labels.dtype)
            records.read_one(41)
    assert opened_anyway


def test_any_cut_is_an_error_or_the_records_before_it(tmp_path):
    path = tmp_path / "a.tfrecords"
    for length in range(1, len(DATA)):
        path.write_bytes(DATA[:length])
        whole, spare = divmod(length, SIZE)
        if spare:
            with pytest.raises(InputError, match=re.escape(f"record {whole} (byte {whole * SIZE}): the file is cut")):
                opened(path)
        else:
            assert np.array_equal(everything(opened(path)), IMAGES[:whole])


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_damage_to_a_compressed_file_is_an_error_or_harmless(tmp_path, compress):
    data, rng = compress(DATA), np.random.default_rng(0)
    flips = [flipped(data, position, int(rng.integers(8))) for position in range(len(data))]
    harmless = 0
    for number, damaged in enumerate(flips + [data[:length] for length in range(1, len(data), 3)]):
        path = tmp_path / f"{number}.tfrecords"
        path.write_bytes(damaged)
        try:
            records = opened(path)
        except InputError as error:
            assert re.search(rf"{number}.tfrecords, record \d \(byte \d+\)", str(error))
        else:
            harmless += 1
            assert np.array_equal(everything(records), IMAGES) and records.labels.tolist() == [3, 1, 2]
    assert harmless <= 12  # GZIP's time and system bytes, and the bits that fill up the last byte


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DATA + bytes(100_000), f"record 3 (byte {len(DATA)}): zero bytes"),
        (DATA + header(2**60) + b"x", f"record 3 (byte {len(DATA)}): its length, {2**60:,} bytes, is over the limit"),
        (DATA + header(2**29) + b"x", f"record 3 (byte {len(DATA)}): the file is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "record 0 (byte 0): this is a Git LFS pointer"),
        (b"<html>Sign in to download</html>", "record 0 (byte 0): the length fails its checksum: this is no TFRecord"),
        (gzip.compress(bytes(2**23)), "record 0 (byte 0): the GZIP data holds no records"),
        (b"", "empty, with no records"),
    ],
    ids=["padding", "absurd length", "large length", "lfs", "html", "zeros", "empty"],
)
def test_a_file_that_is_not_what_it_seems_is_refused_in_little_memory(tmp_path, content, message):
    path = tmp_path / "a.tfrecords"
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=re.escape(message)):
            opened(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_first_length_that_looks_like_a_compression_signature(tmp_path, length):
    record = raw_records(IMAGES[:1])[0] | {"pad": bytes(length - 100)}
    record["pad"] += bytes(length - len(example(record)))
    path = write(tmp_path / "a.tfrecords", [record])
    assert path.read_bytes()[:2] == length.to_bytes(2, "little")
    assert np.array_equal(everything(opened(path)), IMAGES[:1])


def test_more_records_than_one_run_holds(tmp_path):
    path = tmp_path / "a.tfrecords"
    path.write_bytes(DATA * 12_000)
    records = opened(path)
    assert records.labels.tolist() == [3, 1, 2] * 12_000
    assert np.array_equal(records.read_one(35_999), IMAGES[2])
    assert records.shards.place(35_999) == f"a.tfrecords, record 35,999 (byte {35_999 * SIZE:,})"


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_mangled_payloads_with_sound_checksums_give_a_message_or_protobufs_sample(tmp_path, rounds):
    path, rng = tmp_path / "a.tfrecords", np.random.default_rng(2)
    changes = [{}, {"label": [0, 1]}, {"label": "dry"}, {"label": 0.5}, {"height": 2, "width": 2}, {"shape": [2, 2]}]
    changes += [{"img_raw": IMAGES[0] / 255}, {"img_raw": IMAGES[0]}, {"img_raw": encoded(IMAGES[0])}]
    outcomes = set()
    for _ in range(rounds):
        sound = example(RECORDS[0] | changes[rng.integers(len(changes))], packed=rng.random() < 0.8)
        payload = bytearray(sound)
        for position in rng.integers(len(payload), size=rng.integers(1, 3)):
            payload[position] = rng.choice([0, 1, 2, 0x0A, 0x12, 0x1A, 0x7F, 0x80, 0xFF, rng.integers(256)])
        write(path, [bytes(payload), sound][:: rng.choice([1, -1])])
        verify(path)
        try:
            records = opened(path)
            images = [records.read_one(index) for index in range(2)]
            examples = list(read_examples(path))
        except InputError:
            outcomes.add("message")
            continue
        outcomes.add("read")
        for image, features in zip(images, examples, strict=True):
            stored = features[records.keys.image.name]
            if not records.format:
                expected = np.frombuffer(stored[0], image.dtype) if isinstance(stored, list) else stored
                assert np.array_equal(image.ravel(), expected, equal_nan=True)
    assert outcomes == {"message", "read"}
