"""Examples in the original's schema, and the framing that makes them a TFRecord file."""

import gzip
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from torchcorn.records.format.checksum import masked_crc32c

_CHECKSUM = struct.Struct("<I")
_GZIP_LEVEL = 3  # on pixels, higher levels save little and take far longer


def encode_example(image: bytes, label: int | Sequence[int]) -> bytes:
    """A serialized `tf.train.Example` with `img_raw` (bytes) and `label` (one int64, or several for one-hot)."""
    head, tail = _around_image(len(image), (label,) if isinstance(label, int) else tuple(label))
    return b"".join((head, image, tail))


def frame_record(payload: bytes) -> bytes:
    """The payload behind its length, each followed by its checksum."""
    return b"".join((_record_header(len(payload)), payload, _CHECKSUM.pack(masked_crc32c(payload))))


def write_records(path: Path, payloads: Iterable[bytes], compress: bool = False) -> None:
    """Write a TFRecord file. The GZIP header holds no name or time, so equal records give equal bytes."""
    with path.open("wb", buffering=1 << 20) as file:
        if compress:
            with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as compressed:
                compressed.writelines(map(frame_record, payloads))
        else:
            file.writelines(map(frame_record, payloads))


@lru_cache(maxsize=256)
def _record_header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _CHECKSUM.pack(masked_crc32c(packed))


@lru_cache(maxsize=256)
def _around_image(size: int, labels: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The bytes of an Example before and after its image.

    Example{1: Features{1: repeated Entry{1: key, 2: Feature{1: BytesList{1: bytes} | 3: Int64List{1: packed}}}}}
    """
    label_feature = _field(3, _field(1, b"".join(map(encode_varint, labels))))
    tail = _field(1, _field(1, b"label") + _field(2, label_feature))
    image_feature = _field(1, _field(1, b"", more=size), more=size)
    image_entry = _field(1, _field(1, b"img_raw") + _field(2, image_feature, more=size), more=size)
    return _field(1, image_entry, more=size + len(tail)), tail


def _field(number: int, content: bytes, more: int = 0) -> bytes:
    """A length-delimited field whose content goes on for `more` bytes."""
    return bytes([number << 3 | 2]) + encode_varint(len(content) + more) + content


def encode_varint(value: int) -> bytes:
    value &= 2**64 - 1
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
