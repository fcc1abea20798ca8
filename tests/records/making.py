"""Records for tests, written byte by byte and without the package, in forms that protobuf itself would not choose."""

import io
import struct

import numpy as np
from crc32c import crc32c
from PIL import Image


def varint(value):
    value, digits = value % 2**64, []
    while value > 127:
        value, digit = divmod(value, 128)
        digits.append(digit + 128)
    return bytes([*digits, value])


def field(number, content):
    return varint(number * 8 + 2) + varint(len(content)) + content


def feature(value, packed=True):
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return field(1, field(1, value))
    values = np.ravel(value)
    if values.dtype.kind == "f":
        number, tag, items = 2, b"\x0d", [struct.pack("<f", item) for item in values]
    else:
        number, tag, items = 3, b"\x08", [varint(int(item)) for item in values]
    return field(number, field(1, b"".join(items)) if packed else b"".join(tag + item for item in items))


def example(features, packed=True, key_first=True):
    pairs = [(field(1, key.encode()), field(2, feature(value, packed))) for key, value in features.items()]
    return field(1, b"".join(field(1, b"".join(pair if key_first else pair[::-1])) for pair in pairs))


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    """The bytes of a file. Each record is a dict of features, or a payload."""
    payloads = [example(record) if isinstance(record, dict) else record for record in records]
    return b"".join(header(len(payload)) + payload + checksum(payload) for payload in payloads)


def write(path, records, compress=bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(framed(records)))
    return path


def pictures(count, shape=(6, 6, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def raw_records(images, labels=None):
    labels = range(len(images)) if labels is None else labels
    return [{"label": label, "img_raw": image.tobytes()} for image, label in zip(images, labels, strict=True)]


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    image.save(file, format, **options)
    return file.getvalue()


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]
