"""Sets that come as arrays: MNIST's IDX files, CIFAR-10's binary files, and either one downloaded by name."""

import gzip
import logging
import math
import re
import struct
import sys
import zlib
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.packing.entries import Entry, Source

log = logging.getLogger(__name__)

MAX_ARRAY_BYTES = 2**31  # one file, inflated; the largest EMNIST file has 0.55 GB
DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar-10": "CIFAR10"}

_IDX_NAME = re.compile(r"(.*?)(train|t10k|test)[-_](images[-._]idx3|labels[-._]idx1)[-_]ubyte(?:\.gz)?")
_CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch)\.bin")
_CIFAR_CLASS_FILE = "batches.meta.txt"
_CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_CIFAR_ROW_BYTES = 1 + 3 * 32 * 32
_USUAL_PLACES = (".", "raw", "MNIST/raw", "FashionMNIST/raw", "cifar-10-batches-bin")

Part = tuple[str, np.ndarray, np.ndarray]  # the split, NHWC images, and labels


def array_files(source: Path) -> list[Path]:
    """The IDX or CIFAR-10 files that `source` stands for, if any. One file stands for the set that it is in."""
    if source.is_file():
        return _files_in(source.parent) if _is_array_file(source.name) else []
    return next(filter(None, (_files_in(source / place) for place in _USUAL_PLACES if (source / place).is_dir())), [])


def read_arrays(files: Sequence[Path]) -> Source:
    return _read_cifar(files) if any(_CIFAR_NAME.fullmatch(file.name) for file in files) else _read_idx_set(files)


def download(name: str) -> Source:
    """Fetch a set through torchvision, which checks it and keeps it in torch's cache folder."""
    import torch.hub
    from torchvision import datasets

    cache = Path(torch.hub.get_dir()) / "datasets"
    parts = []
    for split in ("train", "test"):
        try:
            with redirect_stdout(sys.stderr):
                data = getattr(datasets, DOWNLOADS[name])(cache, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{name} could not be downloaded to {cache}: {error}\nFetch its files yourself, and give their folder."
            ) from error
        images = np.asarray(data.data)
        parts.append((split, images.reshape(*images.shape[:3], -1), np.asarray(data.targets)))
    return _source(parts, [str(digit) for digit in range(10)] if name == "mnist" else list(data.classes))


def _is_array_file(name: str) -> bool:
    return bool(_IDX_NAME.fullmatch(name) or _CIFAR_NAME.fullmatch(name)) or name == _CIFAR_CLASS_FILE


def _files_in(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("[!.]*") if _is_array_file(file.name) and file.is_file()]
    return sorted(files) if any(file.name != _CIFAR_CLASS_FILE for file in files) else []


def _source(parts: Iterable[Part], classes: list[str]) -> Source:
    entries = [
        Entry(f"{split} image {row}", image, classes[label], split)
        for split, images, labels in parts
        for row, (image, label) in enumerate(zip(images, labels.tolist(), strict=True))
    ]
    height, width, channels = np.shape(entries[0].image)  # type: ignore[arg-type]
    return Source(entries, classes, (height, width, channels))


def _read_idx_set(files: Sequence[Path]) -> Source:
    matches = [(match, file) for file in files if (match := _IDX_NAME.fullmatch(file.name))]
    if len(prefixes := sorted({match[1] for match, _ in matches})) > 1:
        raise InputError(f"{files[0].parent} holds several IDX sets ({some_of(prefixes)}). Give each its own folder.")
    found: dict[str, dict[str, Path]] = {"train": {}, "test": {}}
    for match, file in matches:
        found["train" if match[2] == "train" else "test"].setdefault(match[3][:6], file)
    parts = []
    for split, pair in found.items():
        if len(pair) == 1:
            missing = "labels" if "images" in pair else "images"
            raise InputError(f"{next(iter(pair.values()))} has no {missing} file beside it.")
        if pair:
            images, labels = _read_idx(pair["images"], 3), _read_idx(pair["labels"], 1)
            if len(images) != len(labels):
                raise InputError(
                    f"{pair['images']} has {len(images)} images, but {pair['labels']} {len(labels)} labels."
                )
            parts.append((split, images[..., None], labels))
    if len({images.shape[1:] for _, images, _ in parts}) > 1:
        raise InputError(f"{files[0].parent}: the training and test images differ in size.")
    return _source(parts, [str(label) for label in range(max(int(labels.max()) for *_, labels in parts) + 1)])


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Two zero bytes, the type (8 is uint8), the rank, a big-endian size for each axis, then the values."""
    with path.open("rb") as stored:
        # The bytes decide, since browsers inflate a download and keep its name.
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        try:
            header = file.read(4 + 4 * rank)
            if len(header) < 4 + 4 * rank or header[:4] != bytes([0, 0, 8, rank]):
                raise InputError(f"{path} is not an IDX file of {'images' if rank == 3 else 'labels'}. Fetch it again.")
            shape = struct.unpack(f">{rank}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_ARRAY_BYTES:
                raise InputError(f"{path} claims {size:,} values; 1 to {MAX_ARRAY_BYTES:,} can be read.")
            data = file.read(size + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is damaged ({error}). Fetch it again.") from error
    if len(data) != size:
        raise InputError(
            f"{path} is {'shorter' if len(data) < size else 'longer'} than its header says. Fetch it again."
        )
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_cifar(files: Sequence[Path]) -> Source:
    """Each row is a label byte, then the red, green and blue planes."""
    class_file = files[0].with_name(_CIFAR_CLASS_FILE)
    lines = class_file.read_text("utf-8-sig", "replace").splitlines() if class_file in files else []
    classes = [line.strip() for line in lines if line.strip()] or _CIFAR_CLASSES
    if len(set(classes)) < len(classes):
        raise InputError(f"{class_file} names a class twice.")
    expected = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    if missing := [name for name in expected if files[0].with_name(name) not in files]:
        log.warning("%s is not the whole of CIFAR-10: it lacks %s.", files[0].parent, ", ".join(missing))
    parts = []
    for file in (file for file in files if _CIFAR_NAME.fullmatch(file.name)):
        size = file.stat().st_size
        if size % _CIFAR_ROW_BYTES or not 0 < size <= MAX_ARRAY_BYTES:
            raise InputError(f"{file} has {size:,} bytes, which is not a batch of 3,073-byte rows. Fetch it again.")
        rows = np.fromfile(file, np.uint8).reshape(-1, _CIFAR_ROW_BYTES)
        if (largest := int(rows[:, 0].max())) >= len(classes):
            raise InputError(f"{file}, row {rows[:, 0].argmax()}: label {largest}, with only {len(classes)} classes.")
        images = np.stack(list(rows[:, 1:].reshape(-1, 3, 32, 32).swapaxes(0, 1)), axis=-1)
        parts.append(("test" if file.name.startswith("test") else "train", images, rows[:, 0]))
    return _source(parts, classes)
