"""The checksum that TensorFlow stores in records and checkpoints."""

from crc32c import crc32c

MASK_DELTA = 0xA282EAD8


def masked_crc32c(data: bytes | bytearray | memoryview) -> int:
    """CRC32C, rotated and offset so that data which holds its own checksum is still checked well."""
    crc = crc32c(data)
    return (((crc >> 15) | (crc << 17)) + MASK_DELTA) & 0xFFFFFFFF
