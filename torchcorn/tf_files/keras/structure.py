"""A Keras model's description as a tree of layers, with the many ways of writing a call brought to one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchcorn.tf_files.tensors import Damaged

Found = TypeVar("Found")

MAX_NESTING = 32
_MODELS = ("Sequential", "Functional", "Model")
_NO_OPERATIONS = ("InputLayer", "SpatialDropout2D", *_MODELS)  # Though they may not say if they are trainable.
_OWN_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")


class Produced(NamedTuple):
    """A tensor, by the layer that makes it, which of that layer's calls, and which of that call's results."""

    layer: str
    call: int
    result: int


class Invocation(NamedTuple):
    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(eq=False)
class KerasLayer:
    name: str
    kind: str
    config: dict[str, Any]
    stored: dict[str, Any] = field(repr=False)  # Its entry in the file.
    is_custom: bool = False
    is_operation: bool = False  # A function of keras.ops, which may have the name of a layer.
    layers: list["KerasLayer"] | None = None  # A model's.
    calls: list[Invocation] = field(default_factory=list)  # Within a functional model.
    inputs: list[Produced] = field(default_factory=list)  # A functional model's.
    outputs: list[Produced] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def is_trainable(self) -> bool:
        return bool(self.config.get("trainable", True))

    def leaves(self) -> Iterator["KerasLayer"]:
        if self.layers is None:
            yield self
        for layer in self.layers or ():
            yield from layer.leaves()


def read_structure(stored: dict[str, Any], is_keras3: bool) -> KerasLayer:
    try:
        return _layer(stored, is_keras3, {}, 0)
    except (KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise Damaged(f"its description is not one that Keras writes ({error!r})") from error


def plain(value: Any) -> Any:
    """A setting or an argument, without the wrapping that JSON needed."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get("class_name"):
        case "__keras_tensor__":
            return _produced(value["config"]["keras_history"])
        case "__tuple__" | "TensorShape":
            return plain(value["items"] if "items" in value else value["config"]["value"])
        case "__tensor__" | "__numpy__":
            return value["config"]["value"]
        case "__ellipsis__":
            return ...
        case "__slice__":
            return plain(value.get("config"))
        case None if set(value) == {"start", "stop", "step"}:
            return slice(value["start"], value["stop"], value["step"])
    return {key: plain(item) for key, item in value.items()}


def found_in(value: Any, kind: type[Found]) -> list[Found]:
    """All of this kind, in lists and dicts of any depth."""
    if isinstance(value, kind):
        return [value]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [found for item in inner for found in found_in(item, kind)]


def _layer(stored: dict[str, Any], is_keras3: bool, shared: dict[int, KerasLayer], depth: int) -> KerasLayer:
    if depth > MAX_NESTING:
        raise Damaged(f"its models are nested past the limit of {MAX_NESTING}")
    kind, config = str(stored["class_name"]), stored["config"]
    config = {"layers": config} if isinstance(config, list) else config  # A Sequential before Keras 2.2.3.
    layer = KerasLayer(
        name=str(stored.get("name") or config.get("name") or kind.lower()),
        kind=kind,
        config={key: plain(value) for key, value in config.items() if key != "layers"},
        stored=stored,
        is_custom=str(stored.get("module", "keras")).split(".")[0] not in _OWN_PACKAGES,
        is_operation=is_keras3 and "trainable" not in config and kind not in _NO_OPERATIONS,
        calls=[_invocation(node, kind) for node in stored.get("inbound_nodes", ())],
    )
    if kind in _MODELS and "layers" in config and not layer.is_custom:
        layer.layers = [_layer(inner, is_keras3, shared, depth + 1) for inner in config["layers"]]
    if layer.layers is not None and kind != "Sequential":
        layer.inputs = found_in(_listed(plain(config["input_layers"])), Produced)
        layer.outputs = found_in(_listed(plain(config["output_layers"])), Produced)
        if is_keras3:  # It counts a nested model's calls from 1 here, and from 0 in other layers' calls.
            nested = {inner.name for inner in layer.layers if inner.kind == "Functional"}
            layer.outputs = [end._replace(call=end.call - (end.layer in nested)) for end in layer.outputs]
    # A layer that two models share is described in each, and its weights are stored once.
    if (number := stored.get("shared_object_id")) is not None:
        first = shared.setdefault(number, layer)
        for own, same in zip(layer.leaves(), first.leaves(), strict=False):
            own.weights = same.weights
    return layer


def _invocation(node: Any, kind: str) -> Invocation:
    if isinstance(node, dict) and "args" in node:
        return Invocation(plain(node["args"]), plain(node["kwargs"]))
    # Keras 2 lists the first argument's tensors, each with all the other arguments. An operation's has no list.
    keywords: dict[str, Any] = {}

    def first(entry: Any) -> Any:
        if isinstance(entry, dict):
            return [first(item) for _, item in sorted(entry.items())]
        if not isinstance(entry[0], str):
            return [first(item) for item in entry]
        keywords.update({key: _listed(plain(value)) for key, value in (entry[3] if len(entry) > 3 else {}).items()})
        return entry[2] if entry[0] == "_CONSTANT_VALUE" else _produced(entry)

    argument = first(node)
    is_wrapped = isinstance(argument, list) and len(argument) == 1 and kind != "TFOpLambda"
    return Invocation([argument[0] if is_wrapped else argument], keywords)


def _listed(value: Any) -> Any:
    """With each [layer, call, result] in it recognised."""
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in sorted(value.items())}
    if not isinstance(value, list):
        return value
    is_tensor = len(value) == 3 and list(map(type, value)) == [str, int, int]
    return _produced(value) if is_tensor else [_listed(item) for item in value]


def _produced(entry: list[Any]) -> Produced:
    if list(map(type, entry[:3])) != [str, int, int]:
        raise Damaged("its description names a tensor wrongly")
    return Produced(*entry[:3])
