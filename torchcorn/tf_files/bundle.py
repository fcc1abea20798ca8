"""A Saver checkpoint's tensors: PREFIX.index lists them, and PREFIX.data-*-of-* hold their bytes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from torchcorn.errors import InputError
from torchcorn.records.format.checksum import masked_crc32c
from torchcorn.tf_files.contents import first_bytes
from torchcorn.tf_files.messages import dimensions, message_class
from torchcorn.tf_files.table import decode_table, encode_table, varints
from torchcorn.tf_files.tensors import DTYPES, MAX_RANK, Damaged, checked_shape, joined, type_name, widened
from torchcorn.tf_files.tensors import Tensors as Tensors

BUNDLE_VERSION = 1
MAX_INDEX_BYTES = 2**26
_HEADER_KEY = b""
_SLICE_MARK = b"\0"


def part_of(prefix: Path, ending: str) -> Path:
    return prefix.with_name(prefix.name + ending)


def data_file(prefix: Path, shard: int = 0, shards: int = 1) -> Path:
    return part_of(prefix, f".data-{shard:05d}-of-{shards:05d}")


def read_bundle(prefix: Path) -> Tensors:
    """Every numeric tensor, each checked against its checksum."""
    with _index(prefix) as (shards, entries):
        return {
            key.decode(errors="replace"): _tensor(prefix, shards, key, entries)
            for key, entry in entries.items()
            if not key.startswith(_SLICE_MARK) and entry.dtype in DTYPES
        }


def read_text_entry(prefix: Path, name: str) -> bytes:
    """A scalar string, which is stored as its length, a checksum of that, and its bytes. Empty if there is none."""
    if not part_of(prefix, ".index").is_file():
        return b""
    with _index(prefix) as (shards, entries):
        if (entry := entries.get(name.encode())) is None or entry.slices:
            return b""
        content = _bytes_of(data_file(prefix, entry.shard_id, shards), entry)
        (size,), start = varints(bytes(content[:10]), 0, 1)
        if masked_crc32c((size % 2**32).to_bytes(4, "little") + content[start:]) != entry.crc32c:
            raise Damaged(f"checksum mismatch in {name}")
        return bytes(content[start + 4 :])


@contextmanager
def _index(prefix: Path) -> Iterator[tuple[int, dict[bytes, Any]]]:
    """The number of shards and each key's entry. Damage that is found meanwhile is put down to the index."""
    index = part_of(prefix, ".index")
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise InputError(f"{index} is over {MAX_INDEX_BYTES // 2**20} MiB, too large for a checkpoint index.")
    first_bytes(index)
    try:
        table = decode_table(index.read_bytes())
        if _HEADER_KEY not in table:
            raise Damaged("it has no header")
        header = message_class("BundleHeader").FromString(table.pop(_HEADER_KEY))
        if header.version.min_consumer > BUNDLE_VERSION or header.endianness:
            raise InputError(f"{index} is big-endian or in a newer format than this torchcorn reads.")
        entries = {key: message_class("BundleEntry").FromString(value) for key, value in table.items()}
        _check_sizes(prefix, header.num_shards, list(entries.values()))
        yield header.num_shards, entries
    except (Damaged, DecodeError) as error:
        raise InputError(f"{index} is damaged: {error}. Copy it again, or use an earlier checkpoint.") from error


def write_bundle(prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
    numbers = {dtype: number for number, dtype in DTYPES.items() if type_name(number) == dtype.name}
    header = message_class("BundleHeader")(num_shards=1, version={"producer": BUNDLE_VERSION})
    table = {_HEADER_KEY: header.SerializeToString()}
    with data_file(prefix).open("wb") as file:
        for name, tensor in sorted(tensors.items()):
            content = tensor.tobytes()
            table[name.encode()] = message_class("BundleEntry")(
                dtype=numbers[tensor.dtype],
                shape={"dim": [{"size": size} for size in tensor.shape]},
                offset=file.tell(),
                size=len(content),
                crc32c=masked_crc32c(content),
            ).SerializeToString()
            file.write(content)
    part_of(prefix, ".index").write_bytes(encode_table(table))


def _check_sizes(prefix: Path, shards: int, entries: list[Any]) -> None:
    """Before anything is read, so that memory never exceeds what the files hold."""
    ends: dict[int, int] = {}
    for entry in sorted((entry for entry in entries if not entry.slices), key=lambda entry: (entry.offset, entry.size)):
        if not 0 <= entry.shard_id < shards or entry.size < 0 or entry.offset < ends.get(entry.shard_id, 0):
            raise Damaged("its tensors overlap, or lie outside the data files")
        ends[entry.shard_id] = entry.offset + entry.size
    for shard, end in sorted(ends.items()):
        path = data_file(prefix, shard, shards)
        if not path.is_file():
            raise InputError(f"{path} is missing. A checkpoint needs its .index file and every .data file.")
        first_bytes(path)
        if (size := path.stat().st_size) < end:
            raise InputError(f"{path} is cut short: it has {size:,} bytes of {end:,}. Copy it again.")


def _tensor(prefix: Path, shards: int, key: bytes, entries: Mapping[bytes, Any]) -> np.ndarray:
    entry, name = entries[key], key.decode(errors="replace")
    if not entry.slices:
        return _stored(prefix, shards, name, entry)
    # A partitioned variable lists its slices, each of which is an entry of its own.
    shape, keys = checked_shape(dimensions(entry.shape), name), [_slice_key(key, piece) for piece in entry.slices]
    if len(set(keys)) < len(keys) or any(key not in entries or entries[key].slices for key in keys):
        raise Damaged(f"a slice of {name} is missing")
    pieces = [
        (piece, _stored(prefix, shards, name, entries[key])) for piece, key in zip(entry.slices, keys, strict=True)
    ]
    return joined(shape, pieces, name)


def _stored(prefix: Path, shards: int, name: str, entry: Any) -> np.ndarray:
    shape, dtype = checked_shape(dimensions(entry.shape), name), DTYPES.get(entry.dtype)
    if dtype is None or math.prod(shape) * dtype.itemsize != entry.size:
        raise Damaged(f"the size of {name} does not fit its shape")
    path = data_file(prefix, entry.shard_id, shards)
    content = _bytes_of(path, entry)
    if masked_crc32c(content) != entry.crc32c:
        raise InputError(
            f"{path}, tensor {name} (byte {entry.offset:,}): checksum mismatch. "
            "Copy the checkpoint again, or use an earlier one."
        )
    return widened(np.frombuffer(content, dtype), entry.dtype).reshape(shape)


def _bytes_of(path: Path, entry: Any) -> bytearray:
    content = bytearray(entry.size)
    with path.open("rb") as file:
        file.seek(entry.offset)
        file.readinto(content)
    return content


def _slice_key(name: bytes, piece: Any) -> bytes:
    """TensorFlow's OrderedCode of 0, the name, the rank, and each axis's start and length (-1 for all of it)."""
    spans = b"".join(_ordered(span.start) + _ordered(span.length or -1) for span in piece.extent)
    return _SLICE_MARK + name + b"\0\1" + bytes([1, min(len(piece.extent), MAX_RANK)]) + spans


def _ordered(number: int) -> bytes:
    """Two's complement in n bytes, with its first n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % 256**size) ^ ((2**size - 1) << 7 * size)).to_bytes(size, "big")
