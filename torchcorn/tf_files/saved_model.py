"""A SavedModel of TensorFlow 1 or 2: its serving graph, its variables, and what Keras noted beside them."""

from pathlib import Path
from typing import Any

from torchcorn.errors import InputError, some_of
from torchcorn.tf_files.bundle import part_of, read_bundle, read_text_entry
from torchcorn.tf_files.contents import naming, read_message
from torchcorn.tf_files.graph_defs import GraphReader
from torchcorn.tf_files.keras.annotations import KerasNotes, read_keras_notes
from torchcorn.tf_files.messages import dimensions, message_class
from torchcorn.tf_files.nodes import Listing
from torchcorn.tf_files.restoring import restored
from torchcorn.tf_files.stored_model import StoredModel
from torchcorn.tf_files.tensors import Damaged, type_name

GRAPH_FILE = "saved_model.pb"
VARIABLES = "variables/variables"
DEFAULT_SIGNATURE = "serving_default"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def read_saved_model(file: Path) -> StoredModel:
    folder, (number, meta) = file.parent, _serving_graph(file)
    prefix = folder / VARIABLES
    saved = read_bundle(prefix) if part_of(prefix, ".index").is_file() else {}
    with naming(file):
        notes = read_keras_notes(folder, meta.objects) if meta.objects.nodes else KerasNotes()
        reader, outputs, added = GraphReader(meta.graph, notes.mark), _signature(meta), list[Listing]()
        if not outputs and meta.objects.nodes:
            added, outputs = _call_of_root(meta.objects, reader, prefix)
        graph = reader.graph(added)
        tensors, keys = restored(graph, saved, meta.saver.restore_op_name)
        for variable in added:
            if (key := variable.attributes.get("key")) in saved:
                tensors[variable.name], keys[variable.name] = saved[key], (key, "")
        if not saved and any(node.is_variable for node in graph.nodes):
            raise InputError(f"{prefix}.index is missing. A SavedModel needs its variables folder beside {file.name}.")
        if missing := [name for name in outputs if graph.find(name) is None]:
            raise Damaged(f"its signature names {missing[0]}, which it does not hold")
    return StoredModel(
        folder,
        "SavedModel",
        graph,
        tensors,
        tuple(filter(None, map(graph.find, outputs))),
        compiled=notes.compiled,
        notes=notes.lost,
        keys=keys,
        graph_file=file,
        message="SavedModel",
        meta_graph=number,
        added_call=(added[-1].attributes["f"], [name for name, _ in added[-1].inputs]) if added else None,
    )


def _serving_graph(file: Path) -> tuple[int, Any]:
    metas = read_message(file, "SavedModel").meta_graphs
    if not metas or not all(meta.graph.node for meta in metas):
        raise InputError(f"{file} is cut short, or is no SavedModel. Copy it again.")
    return min(enumerate(metas), key=lambda pair: ("serve" not in pair[1].info.tags, len(pair[1].info.tags)))


def _signature(meta: Any) -> list[str]:
    """The names of the outputs. Where several signatures differ, none is taken for the user."""
    keys = [key for key in sorted(meta.signatures) if not key.startswith("__")]
    signatures = [meta.signatures[key] for key in ([DEFAULT_SIGNATURE] if DEFAULT_SIGNATURE in keys else keys)]
    outputs = [tensor.name for signature in signatures for _, tensor in sorted(signature.outputs.items())]
    return list(dict.fromkeys(filter(None, outputs)))


def _call_of_root(objects: Any, reader: GraphReader, prefix: Path) -> tuple[list[Listing], list[str]]:
    """With no signature: a call of the saved object's own function, as `model(images)` is, and its outputs."""
    nodes = objects.nodes
    functions = {child.name: nodes[child.node] for child in nodes[0].children if 0 <= child.node < len(nodes)}
    functions = {name: node for name, node in functions.items() if node.function.names}
    chosen = [functions["__call__"]] if "__call__" in functions else list(functions.values())
    traces = [name for node in chosen for name in node.function.names if _image_of(objects.traces[name].arguments)]
    if len(chosen) != 1 or not traces or traces[0] not in reader.library:
        held = f" Its functions are {some_of(sorted(functions))}." if functions else ""
        raise InputError(
            f"{prefix.parents[1]} has no signature, and no one function from an image to a result.{held} "
            "Save it again with tf.saved_model.save(model, FOLDER, signatures=FUNCTION)."
        )
    trace = objects.traces[traces[0]]
    spec = _image_of(trace.arguments)
    shape = None if spec.shape.unknown_rank else dimensions(spec.shape)
    listings = [Listing("call_input", "Placeholder", (), {"dtype": type_name(spec.dtype), "shape": shape})]
    tracked = message_class("TrackedObjects").FromString(read_text_entry(prefix, _OBJECT_GRAPH)).nodes
    passed = ["call_input"]
    for number in trace.bound_inputs:
        if not 0 <= number < len(nodes) or (nodes[number].HasField("variable") and number >= len(tracked)):
            raise Damaged("a function captures an object that it does not hold")
        captured, name = nodes[number], f"captured_{number}"
        if captured.HasField("constant"):
            name = captured.constant.name
        elif name not in passed and captured.HasField("variable"):
            sizes = dimensions(captured.variable.shape)
            key = next((stored.key for stored in tracked[number].attributes), "")
            listings.append(Listing(name, "VarHandleOp", (), {"shape": sizes, "key": key}))
        elif name not in passed:
            listings.append(Listing(name, "Resource", obstacle="is a table or an asset, which cannot be imported"))
        passed.append(name)
    listings.append(Listing("call", "StatefulPartitionedCall", [(name, 0) for name in passed], {"f": traces[0]}))
    return listings, [f"call:{port}" for port in range(len(reader.library[traces[0]].signature.output_arg))]


def _image_of(arguments: Any) -> Any:
    """A trace's one tensor argument, unless it has others or a flag such as `training` is set."""
    specs, pending = [], [arguments]
    while pending:
        item = pending.pop()
        if item.flag:
            return None
        specs += [item.spec] if item.HasField("spec") else []
        pending += [*item.list.values, *item.tuple.values, *item.dict.fields.values()]
    return specs[0] if len(specs) == 1 else None
