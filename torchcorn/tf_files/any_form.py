"""From whatever names a TensorFlow or Keras model to its graph and tensors. The form is known by the content."""

import os
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.tf_files.bundle import part_of, read_bundle
from torchcorn.tf_files.contents import content_of, naming, read_message
from torchcorn.tf_files.graph_defs import GraphReader
from torchcorn.tf_files.keras.containers import CONFIG, WEIGHTS, read_archive, read_hdf5
from torchcorn.tf_files.keras.translation import translate
from torchcorn.tf_files.restoring import restored
from torchcorn.tf_files.saved_model import GRAPH_FILE, read_saved_model
from torchcorn.tf_files.saver import find_prefix, holds_checkpoints, names_checkpoint
from torchcorn.tf_files.single_file import read_single_file
from torchcorn.tf_files.stored_model import StoredModel
from torchcorn.tf_files.tensors import Tensors

_MOST_FILES_LOOKED_AT = 1000
_SAVED_MODEL_PARTS = ("variables", "keras_metadata.pb", "fingerprint.pb")
_SUFFIXES = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras")  # By which a folder's one model is found.


def open_model(source: str | os.PathLike[str]) -> StoredModel:
    """Take a model's file, any file of it, its prefix, or a folder that holds one model. None of its code is run."""
    path = Path(source).absolute()
    for folder in path.parents[:2]:
        if (folder / GRAPH_FILE).is_file() and path.relative_to(folder).parts[0] in _SAVED_MODEL_PARTS:
            return _from_file(folder / GRAPH_FILE)
    if path.name in (CONFIG, WEIGHTS) and _is_unzipped(path.parent):
        return _in_folder(path.parent)
    if names_checkpoint(path) or not path.exists():
        return _checkpoint(path)
    return _in_folder(path) if path.is_dir() else _from_file(path)


def _in_folder(folder: Path) -> StoredModel:
    if (folder / GRAPH_FILE).is_file():
        return _from_file(folder / GRAPH_FILE)
    if _is_unzipped(folder):
        with naming(folder):
            return translate(folder, read_archive(folder))
    if holds_checkpoints(folder):
        return _checkpoint(folder)
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))[:_MOST_FILES_LOOKED_AT]
    models = [path for path in paths if (path / GRAPH_FILE).is_file() or _is_model_file(path)]
    if len(models) > 1:
        raise InputError(f"{folder} holds several models. Name one: {some_of([path.name for path in models])}.")
    return open_model(models[0]) if models else _checkpoint(folder)


def _is_unzipped(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file()


def _is_model_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _SUFFIXES


def _from_file(path: Path) -> StoredModel:
    with naming(path):
        match content_of(path):
            case "HDF5":
                return translate(path, read_hdf5(path))
            case "zip":
                return translate(path, read_archive(path))
            case "SavedModel":
                return read_saved_model(path)
            case "MetaGraph":
                return _with_graph(path.with_suffix("") if path.suffix == ".meta" else path, path, {})
        graph = GraphReader(read_message(path, "Graph")).graph()
        return StoredModel(path, "frozen graph", graph, graph_file=path, message="Graph")


def _checkpoint(source: Path) -> StoredModel:
    prefix = find_prefix(source)
    saved = read_bundle(prefix) if part_of(prefix, ".index").is_file() else read_single_file(prefix)
    if (meta_file := part_of(prefix, ".meta")).is_file():
        return _with_graph(prefix, meta_file, saved)
    return StoredModel(prefix, "checkpoint", None, saved)


def _with_graph(prefix: Path, meta_file: Path, saved: Tensors) -> StoredModel:
    meta = read_message(meta_file, "MetaGraph")
    if not meta.graph.node:
        raise InputError(f"{meta_file} is damaged or cut short. Copy it again.")
    with naming(meta_file):
        graph = GraphReader(meta.graph).graph()
        tensors, keys = restored(graph, saved, meta.saver.restore_op_name)
    return StoredModel(prefix, "checkpoint", graph, tensors, keys=keys, graph_file=meta_file, message="MetaGraph")
