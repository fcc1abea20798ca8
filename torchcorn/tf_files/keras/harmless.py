"""A copy of a Keras file with nothing left in it that would make Keras import or run the file's code."""

import json
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from torchcorn.tf_files.contents import content_of
from torchcorn.tf_files.keras.containers import CONFIG, archive_parts, read_archive, read_hdf5
from torchcorn.tf_files.keras.emitter import Sizes
from torchcorn.tf_files.keras.structure import KerasLayer, Produced, found_in, read_structure
from torchcorn.tf_files.keras.translation import TRAINING_SETTINGS, function_of

LayerPath = tuple[str, ...]

_PLAIN_DATA = ("__keras_tensor__", "__tuple__", "__tensor__", "__numpy__", "__slice__", "__ellipsis__", "TensorShape")
_NEURAL = re.compile("[ei]lu|Sigmoid|Softmax")
_OF_A_MODEL = ("name", "trainable", "input_layers", "output_layers", "build_input_shape")


def write_harmless_copy(path: Path, folder: Path, blocked: Mapping[LayerPath, Sizes]) -> tuple[Path, bool]:
    """The copy, named as Keras expects, and whether it is of Keras 3."""
    is_hdf5 = path.is_file() and content_of(path) == "HDF5"
    file = read_hdf5(path) if is_hdf5 else read_archive(path)
    text = json.dumps(_harmless(read_structure(file.config, file.is_keras3), blocked, file.is_keras3))
    if is_hdf5:
        with h5py.File(shutil.copyfile(path, copy := folder / "original.h5"), "r+") as stored:
            stored.attrs["model_config"] = text
            for name, *deeper in blocked:
                if not deeper and name in (file.by_layer or ()):
                    stored["model_weights"][name].attrs["weight_names"] = []
    else:
        with zipfile.ZipFile(copy := folder / "original.keras", "w") as archive:
            for name, content in (archive_parts(path) | {CONFIG: text.encode()}).items():
                archive.writestr(name, content)
    return copy, file.is_keras3


def _harmless(
    layer: KerasLayer, blocked: Mapping[LayerPath, Sizes], is_keras3: bool, path: LayerPath = ()
) -> dict[str, Any]:
    """Only stock layers with plain settings, in float32. Each other layer, and each in `blocked`, is a "StandIn".

    A stand-in passes its first input on, or makes a tensor of the shape that `blocked` gives for it.
    """
    stored, config = layer.stored, layer.stored["config"]
    config = config if isinstance(config, dict) else {"name": layer.name}
    placing = ("name", "inbound_nodes", "shared_object_id", "build_config")
    entry = {key: _data(stored[key]) for key in placing if key in stored}
    kept = {key: stored[key] for key in ("class_name", "module") if key in stored} | entry
    if layer.layers is not None:
        inner = [_harmless(each, blocked, is_keras3, (*path, each.name)) for each in layer.layers]
        return kept | {"config": {key: _data(config[key]) for key in _OF_A_MODEL if key in config} | {"layers": inner}}
    if path in blocked or layer.is_custom or (layer.kind != "InputLayer" and function_of(layer) is None):
        settings: dict[str, Any] = {"name": layer.name, "shape": blocked.get(path)}
        settings |= {key: _data(config[key]) for key in ["batch_input_shape"] if key in config}
        if "inbound_nodes" in entry:
            entry["inbound_nodes"] = [_call_on(found_in(call, Produced)[0], is_keras3) for call in layer.calls]
        entry.pop("build_config", None)
        return entry | {"class_name": "StandIn", "config": settings} | ({"module": None} if "module" in stored else {})
    settings = {key: _data(value) for key, value in config.items() if not key.endswith(TRAINING_SETTINGS)}
    if "dtype" in settings and layer.kind != "InputLayer":
        settings["dtype"] = "float32"
    if layer.is_operation:  # HDF5 leaves the module out, so that Keras cannot load its own file.
        family = "core" if layer.kind == "Cast" else "nn" if _NEURAL.search(layer.kind) else "numpy"
        kept["module"] = f"keras.src.ops.{family}"
    if layer.kind in ("DepthwiseConv2D", "SeparableConv2D"):
        settings.pop("groups", None)  # Keras 2 wrote it, and Keras 3 does not take it.
    if isinstance(activation := config.get("activation"), dict):
        is_function = activation["class_name"] == "function"
        own = {"class_name": activation["class_name"], "module": "keras.layers", "config": _data(activation["config"])}
        settings["activation"] = own["config"] if is_function else own
    return kept | {"config": settings}


def _call_on(tensor: tuple[str, int, int], is_keras3: bool) -> Any:
    if not is_keras3:
        return [[*tensor, {}]]
    config = {"shape": [None], "dtype": "float32", "keras_history": list(tensor)}
    return {"args": [{"class_name": "__keras_tensor__", "config": config}], "kwargs": {}}


def _data(value: Any) -> Any:
    """Without any object that Keras would look up by name."""
    if isinstance(value, list):
        return [_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "module" in value or value.get("class_name", _PLAIN_DATA[0]) not in _PLAIN_DATA:
        return None
    return {key: _data(item) for key, item in value.items()}
