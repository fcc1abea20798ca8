"""The sorted table of a checkpoint's .index file, or of a whole single-file checkpoint, in LevelDB's layout.

    file:  data blocks, meta-index block, index block, footer (the last two blocks' offset and size, padding, magic)
    block: entries, their restart offsets, the number of those; then a compression byte and a masked CRC32C
    entry: bytes shared with the previous key, bytes of key, bytes of value (three varints), then the key and the value

The index block has an entry for each data block, whose value is that block's offset and size.
"""

import re
import struct
from collections.abc import Iterator, Mapping

import cramjam

from torchcorn.records.format.checksum import masked_crc32c
from torchcorn.records.format.writing import encode_varint
from torchcorn.tf_files.tensors import MAX_TENSOR_BYTES, Damaged

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_HANDLES_BYTES = 40
_FOOTER_BYTES = _HANDLES_BYTES + len(MAGIC)
_WORD = struct.Struct("<I")
_UNCOMPRESSED, _SNAPPY = b"\0", b"\1"
_SNAPPY_MOST_GAIN = 22  # Its densest element gives 64 bytes for 3.
_MAX_KEY_BYTES = 4096
_VARINT = re.compile(rb"[\x80-\xff]{0,8}[\x00-\x7f]")


def decode_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise Damaged("it is cut short, or is no checkpoint index")
    (_, _, *index_handle), _ = varints(data[-_FOOTER_BYTES : -len(MAGIC)], 0, 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, *index_handle)):
        (offset, size), _ = varints(handle, 0, 2)
        if offset < end:
            raise Damaged("its blocks overlap")
        table.update(_entries(_block(data, offset, size)))
        end = offset + size
    return table


def encode_table(table: Mapping[bytes, bytes]) -> bytes:
    """One data block, which readers take at any size. `table` may not be empty."""
    file = bytearray()

    def add_block(entries: Mapping[bytes, bytes]) -> bytes:
        block, restarts = bytearray(), []
        for key in sorted(entries):
            restarts.append(len(block))
            block += encode_varint(0) + encode_varint(len(key)) + encode_varint(len(entries[key])) + key + entries[key]
        restarts = restarts or [0]
        block += b"".join(map(_WORD.pack, [*restarts, len(restarts)]))
        handle = encode_varint(len(file)) + encode_varint(len(block))
        file.extend(block + _UNCOMPRESSED + _WORD.pack(masked_crc32c(block + _UNCOMPRESSED)))
        return handle

    index = {max(table): add_block(table)}
    handles = add_block({}) + add_block(index)
    return bytes(file) + handles.ljust(_HANDLES_BYTES, b"\0") + MAGIC


def _block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if size < _WORD.size or end + 1 + _WORD.size > len(data) - _FOOTER_BYTES:
        raise Damaged(f"the block at byte {offset:,} does not fit the file")
    if masked_crc32c(data[offset : end + 1]) != _WORD.unpack_from(data, end + 1)[0]:
        raise Damaged(f"checksum mismatch in the block at byte {offset:,}")
    block, compression = data[offset:end], data[end : end + 1]
    if compression == _UNCOMPRESSED:
        return block
    (full_size,), _ = varints(block, 0, 1)
    if compression != _SNAPPY or not _WORD.size <= full_size <= min(size * _SNAPPY_MOST_GAIN, MAX_TENSOR_BYTES):
        raise Damaged(f"the block at byte {offset:,} is compressed in no known way")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise Damaged(f"the block at byte {offset:,} does not decompress") from error


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - _WORD.size * (1 + _WORD.unpack(block[-_WORD.size :])[0])
    position, key = 0, b""
    while position < end:
        (shared, key_size, value_size), position = varints(block, position, 3)
        value_start = position + key_size
        if shared > len(key) or shared + key_size > _MAX_KEY_BYTES or value_start + value_size > end:
            raise Damaged("an entry does not fit its block")
        key, position = key[:shared] + block[position:value_start], value_start + value_size
        yield key, block[value_start:position]


def varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """`count` varints from `position` on, and where they end."""
    numbers = []
    for _ in range(count):
        if not (varint := _VARINT.match(data, position)):
            raise Damaged("a number is cut short or out of range")
        numbers.append(sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint[0])))
        position = varint.end()
    return numbers, position
