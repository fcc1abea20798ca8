"""From whatever names a TensorFlow or Keras model to its graph and tensors. The form is known by the content."""

import os
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.tf_files.bundle import part_of, read_bundle
from torchcorn.tf_files.contents import naming, read_message
from torchcorn.tf_files.graph_defs import GraphReader
from torchcorn.tf_files.restoring import restored
from torchcorn.tf_files.saver import find_prefix, step_in_name
from torchcorn.tf_files.stored_model import StoredModel


def open_model(source: str | os.PathLike[str]) -> StoredModel:
    path = Path(source).absolute()
    if (path / "saved_model.pb").is_file():
        meta = read_message(path / "saved_model.pb", "SavedModel").meta_graphs[0]
        reader = GraphReader(meta.graph)
        graph = reader.graph(reader.listings())
        tensors, keys = restored(graph, read_bundle(path / "variables" / "variables"), meta.saver.restore_op_name)
        signature = meta.signatures[max(meta.signatures, default="")]
        inputs, outputs = (
            tuple(w for t in side.values() if (w := graph.find(t.name)))
            for side in (signature.inputs, signature.outputs)
        )
        return StoredModel(path, "SavedModel", graph, tensors, inputs, outputs, keys=keys)
    if path.suffix == ".pb":
        with naming(path):
            reader = GraphReader(read_message(path, "Graph"))
            return StoredModel(path, "frozen graph", reader.graph(reader.listings()))
    if path.suffix in (".h5", ".keras"):
        raise InputError(f"{path} is a Keras file, which cannot be read yet.")
    is_bare = path.suffix == ".meta" and not path.with_suffix(".index").is_file()
    prefix = path.with_suffix("") if is_bare else find_prefix(path)
    saved = {} if is_bare else read_bundle(prefix)
    if not (meta_file := part_of(prefix, ".meta")).is_file():
        return StoredModel(prefix, "checkpoint", None, saved, step=step_in_name(prefix))
    with naming(meta_file):
        meta = read_message(meta_file, "MetaGraph")
        reader = GraphReader(meta.graph)
        graph = reader.graph(reader.listings())
        tensors, keys = restored(graph, saved, meta.saver.restore_op_name)
    return StoredModel(prefix, "checkpoint", graph, tensors, step=step_in_name(prefix), keys=keys)
