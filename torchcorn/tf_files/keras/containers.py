"""What a Keras file holds, be it HDF5, a .keras archive or that archive as a folder: JSON, and named arrays."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.tf_files.contents import first_bytes, whole_file
from torchcorn.tf_files.tensors import BFLOAT16, Damaged, checked_shape, widened

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
MAX_CONFIG_BYTES = 2**26
MAX_EXPANSION = 50  # Trained weights hardly compress.
_SLACK_BYTES = 2**24
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}

NamedArrays = list[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class KerasFile:
    config: dict[str, Any]
    version: str
    compiled: Any
    by_layer: dict[str, NamedArrays] | None = None  # HDF5: the weights of each of the model's own layers, in order.
    by_path: dict[str, np.ndarray | None] | None = None  # An archive: each array, and None for each group.

    @property
    def is_keras3(self) -> bool:
        return not self.version.startswith("2")


def read_hdf5(path: Path) -> KerasFile:
    with _opened(path) as file:
        if "model_config" not in file.attrs:
            raise _no_model(path, file)
        if _text(file.attrs.get("backend", "")) == "theano":
            raise InputError(f"{path} was saved from Theano, whose convolutions differ. Only TensorFlow's are read.")
        items = _items(file, path.stat().st_size, "model_weights")
        by_layer = {}
        for layer in _names(items["model_weights"], "layer_names"):
            names = _names(items[f"model_weights/{layer}"], "weight_names")
            by_layer[layer] = [(name, _array(items[f"model_weights/{layer}/{name}"])) for name in names]
        config, compiled = (parsed(_text(file.attrs.get(key, "{}"))) for key in ("model_config", "training_config"))
        return KerasFile(config, _text(file.attrs.get("keras_version", "1")), compiled, by_layer=by_layer)


def read_archive(path: Path) -> KerasFile:
    parts = archive_parts(path)
    config = parsed(parts[CONFIG])
    with _opened(io.BytesIO(parts[WEIGHTS])) as file:
        # Some releases wrote Windows's separator into the names.
        by_path = {
            name.replace("\\", "/"): _array(item) if isinstance(item, h5py.Dataset) else None
            for name, item in _items(file, len(parts[WEIGHTS])).items()
            if not name.startswith("optimizer")
        }
    version = str(parsed(parts[METADATA]).get("keras_version"))
    return KerasFile(config, version, config.get("compile_config"), by_path=by_path)


def archive_parts(path: Path) -> dict[str, bytes]:
    names = (CONFIG, METADATA, WEIGHTS)
    if path.is_dir():
        return {name: whole_file(path / name) for name in names}
    first_bytes(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if not set(names) <= set(held := archive.namelist()):
                raise InputError(f"{path} is a zip archive of {some_of(held, 4)}, not a .keras model. Unzip it first.")
            parts = {}
            for name in names:
                size, most = archive.getinfo(name).file_size, path.stat().st_size * MAX_EXPANSION + _SLACK_BYTES
                if size > (most if name == WEIGHTS else MAX_CONFIG_BYTES):
                    raise Damaged(f"its {name} would unpack to {size:,} bytes, which is past the limit")
                with archive.open(name) as member:
                    parts[name] = member.read(size)
            return parts
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError) as error:
        raise Damaged(f"it is cut short, or its zip archive cannot be read ({error})") from error


def parsed(text: str | bytes) -> dict[str, Any]:
    if len(text) > MAX_CONFIG_BYTES:
        raise Damaged(f"its description is past the limit of {MAX_CONFIG_BYTES // 2**20} MiB")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged("its description is not JSON") from error
    return content if isinstance(content, dict) else {}


@contextmanager
def _opened(source: Path | IO[bytes]) -> Iterator[Any]:
    try:
        with h5py.File(source, "r", locking=False if isinstance(source, Path) else None) as file:
            yield file
    except InputError:
        raise
    except KeyError as error:
        raise Damaged(f"it lacks {error}, or only links to it") from error
    except (OSError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        cause = "it is cut short" if "truncated file" in str(error) else f"its HDF5 cannot be read ({error})"
        raise Damaged(cause) from error


def _items(file: Any, file_size: int, under: str = "") -> dict[str, Any]:
    """Each group and array that lies in the file itself. A visit follows no link to another place or file."""
    items: dict[str, Any] = {}
    file.visititems(lambda name, item: items.update({name: item}) if name.startswith(under) else None)
    arrays = [item for item in items.values() if isinstance(item, h5py.Dataset)]
    claimed = sum(math.prod(item.shape or ()) * item.dtype.itemsize for item in arrays)
    if claimed > file_size * MAX_EXPANSION + _SLACK_BYTES:
        raise Damaged(f"its weights claim over {MAX_EXPANSION} times the file's size, which is past the limit")
    return items


def _array(item: Any) -> np.ndarray:
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        raise Damaged(f"{item.name} is no array")
    layout = item.id.get_create_plist()
    filters = {layout.get_filter(number)[0] for number in range(layout.get_nfilters())}
    if item.is_virtual or item.external or filters - _BUILT_IN_FILTERS:
        raise Damaged(f"{item.name} needs another file or a plug-in, which are never opened")
    checked_shape(item.shape, item.name, item.dtype.itemsize)
    if item.dtype.kind == "V" and item.dtype.itemsize == 2:
        return widened(np.asarray(item[()]).view("<u2"), BFLOAT16)
    if item.dtype.kind not in "fiub":
        return np.empty(0, np.float32)  # Such as a vocabulary, which no layer that is read has.
    return np.asarray(item[()], np.float32)


def _names(group: Any, key: str) -> list[str]:
    """A list that is too long for one attribute is stored in numbered parts."""
    parts = [key] if key in group.attrs else []
    while key not in group.attrs and f"{key}{len(parts)}" in group.attrs:
        parts.append(f"{key}{len(parts)}")
    return [_text(name) for part in parts for name in group.attrs[part]]


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _no_model(path: Path, file: Any) -> InputError:
    if "layer_names" in file.attrs or {"layers", "vars", "model_weights"} & set(file):
        return InputError(
            f"{path} holds weights alone, as save_weights writes them, so the layers are unknown. "
            "Build the model in Keras, load these weights, and save it whole with model.save."
        )
    return InputError(f"{path} is an HDF5 file, but holds no Keras model.")
