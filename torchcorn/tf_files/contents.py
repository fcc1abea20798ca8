"""Reading a model's files: what each holds, by its first bytes, and the message for one that is damaged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from torchcorn.errors import InputError
from torchcorn.tf_files.messages import message_class
from torchcorn.tf_files.tensors import FLOAT16, Damaged, type_name

MAX_FILE_BYTES = 2**31  # Protobuf's own limit.
MAX_TEXT_BYTES = 2**27
_LFS_POINTER = b"version https://git-lfs"

# A field's tag, then its length. A GraphDef opens with a node, whose first two fields are its name and its operation.
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_GRAPH = re.compile(rb"\n%b\n%b[A-Za-z0-9._]" % (_LENGTH, _LENGTH))
_META_GRAPH = re.compile(rb"\n%b(\x12|\n\x00)|\x12%b\n" % (_LENGTH, _LENGTH))
_TEXT_GRAPH = re.compile(rb"(\s|#.*\n)*node\s*:?\s*\{")
_TEXT_TYPE = re.compile(rb"(?m)^([ \t]*d?type: *)DT_(\w+?)(?:_REF)?(?=\r?$)")
_TYPE_NUMBERS = {type_name(number): number for number in range(32)} | {"float": 1, "double": 2, "half": FLOAT16}
_FOREIGN = {
    rb".{4}TFL3": "a TensorFlow Lite model. Import the model that it was converted from",
    rb"\x08[\x02-\x0f]\x12": "an ONNX model. Import the model that it was converted from",
    rb'.{8}\{"': "a safetensors file. A torchcorn model needs no import",
    rb"\x80[\x02-\x05]": "a Python pickle, which is never opened. Save the model with model.save",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar": "an archive. Unpack it first",
    rb"(?i:\s*<(!doctype|html))": "a web page, not the model that it may have linked to. Download the file itself",
    rb"\s*\{": "JSON, which holds no weights. Import a file that model.save wrote",
    rb"\Z": "empty. Copy it again",
}


def content_of(path: Path) -> Literal["HDF5", "zip", "SavedModel", "MetaGraph", "Graph"]:
    head = first_bytes(path)
    if head.startswith((b"\x89HDF\r\n", b"PK")):
        return "zip" if head.startswith(b"PK") else "HDF5"
    if head.startswith(b"\x08\x01\x12"):
        return "SavedModel"
    if _GRAPH.match(head) or _TEXT_GRAPH.match(head):
        return "Graph"
    if _META_GRAPH.match(head):
        return "MetaGraph"
    for pattern, what in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{path} is {what}.")
    raise InputError(f"{path} is not a TensorFlow checkpoint, SavedModel, frozen graph or Keras file, or is cut short.")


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


def is_text(path: Path) -> bool:
    return _TEXT_GRAPH.match(first_bytes(path)) is not None


def read_message(path: Path, name: str) -> Any:
    with naming(path):
        content = whole_file(path)
        return _text_graph(content) if name == "Graph" and is_text(path) else message_class(name).FromString(content)


def _text_graph(text: bytes) -> Any:
    """A GraphDef as tf.train.write_graph writes it by default. Our messages take a type's number for its name."""
    if len(text) > MAX_TEXT_BYTES:
        raise Damaged(f"it is past the limit of {MAX_TEXT_BYTES // 2**20} MiB for text; write it with as_text=False")
    text = _TEXT_TYPE.sub(lambda match: b"%b%d" % (match[1], _TYPE_NUMBERS.get(match[2].decode().lower(), 0)), text)
    try:
        return text_format.Parse(text.decode(), message_class("Graph")(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise Damaged(f"its text is cut short, or is no graph ({error!s:.100})") from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file the damage is in."""
    try:
        yield
    except DecodeError as error:
        raise InputError(f"{path} is damaged or cut short. Copy it again.") from error
    except Damaged as error:
        raise InputError(f"{path} is damaged or too large: {error}.") from error
