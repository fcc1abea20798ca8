"""The part of a stored graph that was imported, in real TensorFlow. This file also runs under Python 3.7."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.grappler import tf_optimizer

# These keep state, but only in the session's memory. Any other operation that keeps some, or handles text, is refused.
_CONTAINED = re.compile(
    r"Variable(V2|Shape)?|VarHandleOp|ReadVariableOp|ResourceGather|Assign\w*|Random\w*|TruncatedNormal|Tensor(Array|List)\w*"
    r"|(Stateless)?(While|If)|(Stateful)?PartitionedCall|Optional\w*|Assert|Const|CheckNumerics"
)
_PRODUCTS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")


class OriginalGraph:
    def __init__(self, config: Any, path: str, kind: str, wanted: list[str], start: str, **plan: Any) -> None:
        graph_def = _read(Path(path), kind, plan["meta_graph"])
        if plan["call"]:
            _add_call(graph_def, plan["prefix"], plan["keys"], *plan["call"])
        if graph_def.library.function and kind != "MetaGraph":
            graph_def = _inlined(graph_def, wanted)
        nodes = {node.name: node for node in graph_def.node}
        # TensorFlow numbers the branches of an inlined If, where torchcorn does not.
        names = {re.sub(r"/(then|else)/_\d+/", r"/\1/", name): name for name in nodes}

        def own(tensor: str) -> str:
            name, _, port = tensor.rpartition(":")
            merged = re.fullmatch(r"(.*)/merge_(\d+)", name)  # torchcorn's name for an output of an If.
            return f"{merged[1]}:{merged[2]}" if merged and name not in nodes else f"{names.get(name, name)}:{port}"

        self.wanted = {tensor: own(tensor) for tensor in wanted if own(tensor).rpartition(":")[0] in nodes}
        swaps = {own(after): own(before) for after, before in plan["bypass"].items()}
        self.dtype = _type_of(nodes, own(start))
        swaps[own(start)] = _add(nodes, "Placeholder", dtype={"type": self.dtype.as_datatype_enum})
        for tensor, value in plan["feeds"].items():
            _feed(nodes, swaps, own(tensor), value, plan.setdefault("assigned", {}))
        self.wanted = {tensor: _swapped(swaps, name) for tensor, name in self.wanted.items()}
        self.input = swaps[own(start)]
        kept = _pruned(nodes, swaps, list(self.wanted.values()))
        kept.versions.CopyFrom(graph_def.versions)
        kept.library.function.extend(_checked_functions(kept.node, graph_def.library.function))
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(kept, name="")
            keys = {own(f"{name}:0"): key for name, key in plan["keys"].items()}
            loads = [
                _load(op, plan, keys)
                for op in graph.get_operations()
                if op.type.startswith(("Variable", "VarHandle")) and op.type != "VariableShape"
            ]
        types = {tensor.dtype.name for op in graph.get_operations() if op.type in _PRODUCTS for tensor in op.outputs}
        self.precision = next((name for name in ("bfloat16", "float16") if name in types), "float32")
        self.session = tf.Session(graph=graph, config=config)
        self.session.run(loads)

    def run(self, images: np.ndarray, wanted: list[str]) -> dict[str, np.ndarray]:
        images = (images.round() if self.dtype.is_integer else images).astype(self.dtype.as_numpy_dtype)
        return self.session.run(
            {name: self.wanted[name] for name in wanted if name in self.wanted}, {self.input: images}
        )


def _read(path: Path, kind: str, meta_graph: int) -> Any:
    content = path.read_bytes()
    if kind == "SavedModel":
        return saved_model_pb2.SavedModel.FromString(content).meta_graphs[meta_graph].graph_def
    if kind == "MetaGraph":
        return tf.MetaGraphDef.FromString(content).graph_def
    return text_format.Parse(content, tf.GraphDef()) if kind == "text" else tf.GraphDef.FromString(content)


def _add_call(graph_def: Any, prefix: str, keys: Any, function: str, passed: list[str]) -> None:
    """A SavedModel with no signature holds its function, but nothing that calls it."""
    signature = next(each.signature for each in graph_def.library.function if each.signature.name == function)
    saved = tf.train.load_checkpoint(prefix) if keys else None
    _fill(graph_def.node.add(name=passed[0], op="Placeholder"), dtype={"type": signature.input_arg[0].type})
    for name in sorted(set(passed) & set(keys)):
        dtype = saved.get_variable_to_dtype_map()[keys[name][0]].as_datatype_enum  # type: ignore[union-attr]
        handle = graph_def.node.add(name=name, op="VarHandleOp")
        _fill(handle, dtype={"type": dtype}, shape={"shape": {"unknown_rank": True}}, shared_name={"s": name.encode()})
    given, made = (
        {"list": {"type": [each.type for each in side]}} for side in (signature.input_arg, signature.output_arg)
    )
    call = graph_def.node.add(name="call", op="StatefulPartitionedCall", input=passed)
    _fill(call, f={"func": {"name": function}}, Tin=given, Tout=made)


def _inlined(graph_def: Any, ends: list[str]) -> Any:
    """With calls opened up by TensorFlow's own graph rewriter, which runs nothing."""
    meta = tf.MetaGraphDef(graph_def=graph_def)
    for node in meta.graph_def.node:
        if node.op == "Placeholder" and "shape" not in node.attr:  # The rewriter needs the default spelled out.
            _fill(node, shape={"shape": {"unknown_rank": True}})
    top = {node.name for node in graph_def.node}
    roots = {name for name in top for end in ends if end.startswith((f"{name}/", f"{name}:"))}
    for root in sorted(roots):  # A call whose result nothing takes would be dropped, and one that is fetched left shut.
        meta.graph_def.node.add(name=f"{root}_awaited", op="NoOp", input=[f"^{root}"])
    meta.collection_def["train_op"].node_list.value.extend(f"{root}_awaited" for root in sorted(roots))
    config = tf.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.append("function")
    options.min_graph_nodes, options.function_optimization = -1, options.AGGRESSIVE
    return tf_optimizer.OptimizeGraph(config, meta)


def _fill(node: Any, **attributes: Any) -> None:
    for key, value in attributes.items():
        node.attr[key].CopyFrom(tf.AttrValue(**value))


def _add(nodes: dict[str, Any], op: str, **attributes: Any) -> str:
    name = f"torchcorn/{len(nodes)}"
    nodes[name] = node = tf.NodeDef(name=name, op=op)
    _fill(node, **attributes)
    return f"{name}:0"


def _feed(nodes: dict[str, Any], swaps: dict[str, str], tensor: str, value: Any, assigned: dict[str, Any]) -> None:
    node = nodes.get(tensor.rpartition(":")[0])
    if node is None:
        return
    if node.op.startswith(("Variable", "VarHandle")):
        assigned[tensor] = value
        return
    constant = tf.make_tensor_proto(value)
    swaps[tensor] = _add(nodes, "Const", dtype={"type": constant.dtype}, value={"tensor": constant})


def _type_of(nodes: dict[str, Any], tensor: str) -> Any:
    name, _, port = tensor.rpartition(":")
    node = nodes[name]
    outputs = _definition(node.op).output_arg
    output = outputs[min(int(port), len(outputs) - 1)]
    if output.type_list_attr:
        return tf.as_dtype(node.attr[output.type_list_attr].list.type[int(port) - len(outputs) + 1])
    defaults = {each.name: each.default_value for each in _definition(node.op).attr}
    return tf.as_dtype(output.type or node.attr.get(output.type_attr, defaults.get(output.type_attr)).type).base_dtype


@cache
def _definition(op: str) -> Any:
    graph = tf.Graph()
    return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op)  # The latter before TensorFlow 2.13.


def _swapped(swaps: dict[str, str], source: str) -> str:
    tensor = source if ":" in source else f"{source}:0"
    for _ in swaps:
        tensor = swaps.get(tensor, tensor)
    return tensor


def _pruned(nodes: dict[str, Any], swaps: dict[str, str], ends: list[str]) -> Any:
    """What the ends are computed from. Of what a node waits for, only the choice of a branch or a loop's turn stays."""

    def choices(node: Any, seen: set[str]) -> list[str]:
        found = []
        for awaited in (nodes[name[1:]] for name in node.input if name.startswith("^") and name not in seen):
            seen.add(f"^{awaited.name}")
            source = nodes[awaited.input[0].lstrip("^").partition(":")[0]].op if awaited.input else ""
            if awaited.op.endswith("Merge") or (awaited.op.endswith("Identity") and source.endswith("Switch")):
                found.append(f"^{awaited.name}")
            elif awaited.op in ("NoOp", "Identity"):
                found += choices(awaited, seen)
        return found

    kept, seen, pending = tf.GraphDef(), set(), list(ends)
    while pending:
        name = pending.pop().lstrip("^").partition(":")[0]
        if name not in seen:
            seen.add(name)
            stored = nodes[name]
            inputs = [_swapped(swaps, source) for source in stored.input if not source.startswith("^")]
            inputs += choices(stored, set())
            attributes = {key: value for key, value in stored.attr.items() if not key.startswith("_")}
            kept.node.add(name=name, op=stored.op, input=inputs, attr=attributes)
            pending += inputs
    return kept


def _checked_functions(nodes: Any, library: Any) -> list[Any]:
    """The functions that these nodes use. It is an error if any of them could reach outside the computation."""
    functions, used, pending = {function.signature.name: function for function in library}, {}, list(nodes)
    while pending:
        node = pending.pop()
        called = [node.op, *(each.name for value in node.attr.values() for each in (value.func, *value.list.func))]
        for name in (name for name in called if name in functions and name not in used):
            used[name] = functions[name]
            pending += functions[name].node_def
        if node.op not in functions and not _CONTAINED.fullmatch(node.op):
            definition = _definition(node.op)
            types = [argument.type for argument in (*definition.input_arg, *definition.output_arg)]
            if (
                definition.is_stateful
                or "PyFunc" in node.op
                or {tf.string.as_datatype_enum, tf.variant.as_datatype_enum} & set(types)
            ):
                raise ValueError(f"{node.op} ({node.name}) was not imported and could have effects, so it is not run.")
    return list(used.values())


def _load(variable: Any, plan: dict[str, Any], keys: dict[str, list[str]]) -> Any:
    """TensorFlow reads each value from the checkpoint itself."""
    handle, dtype = variable.outputs[0], variable.get_attr("dtype").base_dtype
    if handle.name in plan.get("assigned", ()):
        value = tf.cast(plan["assigned"][handle.name], dtype)
    else:
        key, piece = keys.get(handle.name, (variable.name, ""))
        (value,) = tf.raw_ops.RestoreV2(
            prefix=plan["prefix"], tensor_names=[key], shape_and_slices=[piece], dtypes=[dtype]
        )
    if variable.type == "VarHandleOp":
        return tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op
