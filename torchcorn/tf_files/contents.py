"""Reading a model's files: what each holds, by its first bytes, and the message for one that is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from torchcorn.errors import InputError
from torchcorn.tf_files.messages import message_class
from torchcorn.tf_files.tensors import Damaged

MAX_FILE_BYTES = 2**31  # Protobuf's own limit.
_LFS_POINTER = b"version https://git-lfs"


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    return head


def whole_file(path: Path) -> bytes:
    first_bytes(path)
    if path.stat().st_size >= MAX_FILE_BYTES:
        raise InputError(f"{path} is past the limit of 2 GiB.")
    return path.read_bytes()


def read_message(path: Path, name: str) -> Any:
    with naming(path):
        return message_class(name).FromString(whole_file(path))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file the damage is in."""
    try:
        yield
    except DecodeError as error:
        raise InputError(f"{path} is damaged or cut short. Copy it again.") from error
    except Damaged as error:
        raise InputError(f"{path} is damaged or too large: {error}.") from error
