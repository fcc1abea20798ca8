"""Which of a checkpoint's tensors each variable gets. The graph's own restore operations say, whatever the names."""

import re
from collections.abc import Iterator

import numpy as np

from torchcorn.tf_files.nodes import Graph, Node, run_by
from torchcorn.tf_files.tensors import Damaged, Tensors

Keys = dict[str, tuple[str, str]]  # For each variable node: the checkpoint's key, and which slice of it, if any.

_RESTORES = ("RestoreV2", "RestoreSlice", "Restore")
_ASSIGNS = ("Assign", "AssignVariableOp")
_SPAN = re.compile(r"([0-9]{1,12}),([0-9]{1,12})")


def restored(graph: Graph, saved: Tensors, restore_op: str) -> tuple[Tensors, Keys]:
    """The tensors by variable node, and each variable's key. One that no variable takes keeps its key."""
    own = graph.find(restore_op)
    # A script may also hold a Saver that loaded other weights to start from. The file names the one that wrote it.
    runs = run_by([own.node]) if own else set(graph.nodes)
    tensors: Tensors = {}
    keys: Keys = {}
    for variable, key, piece in _assignments([node for node in graph.nodes if node in runs]):
        if key in saved:
            tensors[variable.name], keys[variable.name] = _sliced(saved[key], piece, key), (key, piece)
    taken = {key for key, _ in keys.values()}
    return {key: value for key, value in saved.items() if key not in taken} | tensors, keys


def _assignments(nodes: list[Node]) -> Iterator[tuple[Node, str, str]]:
    for node in nodes:
        if node.op in _ASSIGNS and len(node.inputs) == 2 and node.input(0).is_variable:
            restore, port = node.inputs[1]
            if restore.op == "Identity" and restore.inputs:
                restore, port = restore.inputs[0]
            if restore.op in _RESTORES:
                yield node.input(0), _text(restore.input(1), port), _text(restore.input(2), port)


def _text(node: Node, index: int) -> str:
    texts = node.attributes.get("value")
    if not isinstance(texts, np.ndarray) or texts.dtype != object or index >= texts.size:
        return ""
    return str(texts.flat[index].decode(errors="replace"))


def _sliced(whole: np.ndarray, piece: str, key: str) -> np.ndarray:
    """A slice is written as the whole shape and then each axis's start and length, as in "8 3 4,2:-"."""
    if not piece:
        return whole
    spans = [_SPAN.fullmatch(span) for span in piece.rpartition(" ")[2].split(":")]
    if len(spans) != whole.ndim:
        raise Damaged(f"it restores a slice that does not fit {key}")
    return whole[tuple(slice(int(span[1]), int(span[1]) + int(span[2])) if span else slice(None) for span in spans)]
