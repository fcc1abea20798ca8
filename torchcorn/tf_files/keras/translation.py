"""A Keras file as the one graph. A layer that cannot be written out becomes a node that says why, and is never run."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from torchcorn.errors import InputError
from torchcorn.tf_files.keras.activation_ops import activate
from torchcorn.tf_files.keras.containers import KerasFile
from torchcorn.tf_files.keras.emitter import Emitter, Sizes, Symbol, Unsupported, Written, one_of
from torchcorn.tf_files.keras.operation_ops import OPERATIONS, graph_operation
from torchcorn.tf_files.keras.stock_layers import LAYERS, training_only
from torchcorn.tf_files.keras.structure import Invocation, KerasLayer, Produced, found_in, plain, read_structure
from torchcorn.tf_files.keras.weight_order import assign_by_layer, assign_by_path
from torchcorn.tf_files.nodes import Listing, link
from torchcorn.tf_files.stored_model import StoredModel
from torchcorn.tf_files.tensors import Damaged

PLACE = "_keras_place"  # The attribute that holds a node's Place.
TRAINING_SETTINGS = ("_initializer", "_regularizer", "_constraint")
_FRAME = ("name", "trainable", "dtype", "batch_input_shape", "batch_shape", "input_dim", "seed", "autocast", "function")
_ANY_VALUE = ("synchronized", "fused", "renorm_momentum", "lora_alpha")  # The same numbers either way, or unused.
_WHEN_OFF = (
    *("quantization_config", "lora_rank", "renorm", "renorm_clipping", "rms_scaling", "virtual_batch_size"),
    *("adjustment", "pad_to_aspect_ratio", "antialias", "bounding_box_format", "mask", "var"),
)
_HALF_POLICIES = ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


class Place(NamedTuple):
    """Where Keras itself computes a node's output."""

    path: tuple[str, ...]  # The layer's name, after those of the models that hold it.
    layer: KerasLayer
    is_before_activation: bool = False


def translate(path: Path, file: KerasFile) -> StoredModel:
    if file.version.startswith(("0", "1")) and not file.version.startswith("0.1."):
        raise InputError(f"{path} was saved by Keras 1. Load it in Keras 2 and save it again.")
    written = Written(file.is_keras3)
    model = read_structure(file.config, written.is_keras3)
    if model.layers is None:
        raise InputError(
            f"{path} holds a {model.kind:.80}, a model whose layers are joined by Python code that the file lacks. "
            "Load it with that code, write it with model.export(FOLDER), and import that SavedModel."
        )
    if file.by_layer is not None:
        assign_by_layer(model, file.by_layer, written.is_keras3)
    else:
        assign_by_path(model, file.by_path or {}, written.is_keras3)
    try:
        inputs = [_placeholder(written, layer) for layer in _input_layers(model)]
        outputs = _call_model(Emitter(written, model, "", model.is_trainable, False), (), inputs)
    except (KeyError, IndexError, TypeError, AttributeError, CycleError) as error:
        raise Damaged(f"its layers are not joined in a way that Keras writes ({error!r:.200})") from error
    graph = link(written.listings)
    return StoredModel(
        path,
        "Keras file",
        graph,
        written.tensors,
        outputs=tuple(graph.wires[symbol.name, 0] for symbol in outputs),
        compiled=file.compiled if isinstance(file.compiled, dict) and file.compiled else None,
        frozen=frozenset(written.frozen),
        notes=tuple(dict.fromkeys(written.notes)),
    )


def _input_layers(model: KerasLayer) -> list[KerasLayer]:
    layers = model.layers or []
    if model.kind != "Sequential":
        return [{layer.name: layer for layer in layers}[start.layer] for start in model.inputs]
    first = layers[0]
    if first.kind == "InputLayer":
        return [first]
    stated = _input_layers(first)[0].config if first.layers else first.config
    shape = model.config.get("build_input_shape") or stated.get("batch_input_shape") or stated.get("batch_shape")
    return [KerasLayer(f"{first.name}_input", "InputLayer", {"batch_shape": shape}, {})]


def _placeholder(written: Written, layer: KerasLayer) -> Symbol:
    shape = _sizes(layer.config.get("batch_shape") or layer.config.get("batch_input_shape"))
    shape = shape and (-1, *shape[1:])
    attributes = {"shape": shape, "dtype": str(_policy(layer.config.get("dtype")))}
    placeholder = written.add(Listing(layer.name, "Placeholder", (), attributes), shape)
    if attributes["dtype"] == "float32":
        return placeholder
    return written.add(Listing(f"{layer.name}/Cast", "Cast", [(placeholder.name, 0)], {"DstT": "float32"}), shape)


def _call_model(emit: Emitter, path: tuple[str, ...], inputs: list[Symbol]) -> list[Symbol]:
    model, layers = emit.layer, emit.layer.layers or []
    if model.kind == "Sequential":
        for layer in layers:
            if layer.kind != "InputLayer":
                inputs = _call(emit, layer, path, Invocation([inputs[0] if len(inputs) == 1 else inputs], {}))
        return inputs
    # Releases differ in the number that they give a layer's first call, but all keep the calls in order.
    numbers: defaultdict[str, set[int]] = defaultdict(set)
    for tensor in model.outputs + found_in([layer.calls for layer in layers], Produced):
        numbers[tensor.layer].add(tensor.call)
    by_name = {layer.name: layer for layer in layers}

    def place(tensor: Produced) -> tuple[str, int]:
        count, used = len(by_name[tensor.layer].calls), sorted(numbers[tensor.layer])
        return tensor.layer, 0 if count <= 1 else used.index(tensor.call) if len(used) == count else tensor.call

    def filled(value: Any) -> Any:
        if isinstance(value, Produced):
            # A layer that is not written out stands as one node, however many results it has.
            layer = by_name[value.layer]
            return results[place(value)][0 if layer.layers is None and not function_of(layer) else value.result]
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        return [filled(item) for item in value] if isinstance(value, list) else value

    if len(inputs) != len(model.inputs):
        raise Damaged(f"{model.name} is given the wrong number of inputs")
    results = {(start.layer, 0): [symbol] for start, symbol in zip(model.inputs, inputs, strict=True)}
    calls = {(layer.name, number): call for layer in layers for number, call in enumerate(layer.calls)}
    needs = {key: [place(tensor) for tensor in found_in(call, Produced)] for key, call in calls.items()}
    for key in TopologicalSorter(needs).static_order():
        if key not in results:
            results[key] = _call(emit, by_name[key[0]], path, Invocation(*map(filled, calls[key])))
    return [filled(end) for end in model.outputs]


def _call(outer: Emitter, layer: KerasLayer, path: tuple[str, ...], call: Invocation) -> list[Symbol]:
    written, path = outer.written, (*path, layer.name)
    # Keras 3 stores each call's default for `training`, and overrules it in prediction.
    training = None if written.is_keras3 else call.keywords.get("training")
    is_training = outer.is_training if training is None else training is True
    emit = Emitter(written, layer, "/".join(path), outer.is_trainable and layer.is_trainable, is_training)
    if training is True:
        written.notes.append(f"training=True on {emit.scope}: an import predicts in prediction mode")
    tensors = found_in(call, Symbol)
    for tensor in tensors[:1]:
        _record_shape(written, tensor, layer)
    if layer.layers is not None:
        written.add(Listing(f"{emit.scope}/called", "IdentityN", [(tensor.name, 0) for tensor in tensors]), None)
        return _call_model(emit, path, tensors)
    start = len(written.listings)
    try:
        result = _write(emit, call, path)
    except Damaged:
        raise
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, ArithmeticError) as error:
        # Its variables stay, for another call of the same layer.
        written.listings[start:] = [listing for listing in written.listings[start:] if listing.op == "VarHandleOp"]
        why = str(error if isinstance(error, Unsupported) else f"has settings or inputs that do not fit it ({error})")
        sources, attributes = [(tensor.name, 0) for tensor in tensors], {PLACE: Place(path, layer)}
        return [written.add(Listing(emit.scope, f"keras.{layer.kind}", sources, attributes, obstacle=why), None)]
    last = written.listings[-1]
    if len(written.listings) == start or last.name != result.name:
        return [written.add(Listing(emit.scope, "Identity", [(result.name, 0)]), result.shape)]
    last.name, last.attributes[PLACE] = written.unique(emit.scope), Place(path, layer)
    return [Symbol(last.name, result.shape)]


def _write(emit: Emitter, call: Invocation, path: tuple[str, ...]) -> Symbol:
    layer, config = emit.layer, emit.layer.config
    function = function_of(layer)
    if function is None:
        if layer.kind == "Lambda" or layer.is_custom:
            raise Unsupported("is Python code, which is never run")
        named = f"the function {config['function']!r:.80}" if "function" in config else "a layer"
        raise Unsupported(f"is {named} that cannot be imported. If it is a custom one, its code is never run")
    if not layer.is_operation:
        policy = one_of("dtype", _policy(config.get("dtype")), "float32", "float64", "uint8", *_HALF_POLICIES)
        if policy in _HALF_POLICIES:
            emit.written.notes.append(f"the {policy} policy: the import computes in float32, so last digits differ")
    if config.get("activity_regularizer"):
        emit.written.notes.append(f"the activity regularizer of {emit.scope}")
    frame = (*_FRAME, *_ANY_VALUE, "activation", "training")
    settings = {
        key: value
        for key, value in (config | call.keywords).items()
        if (key not in frame or (key == "dtype" and function is OPERATIONS["Cast"]))
        and not key.endswith(TRAINING_SETTINGS)
        and (key not in _WHEN_OFF or value)
    }
    if function is not training_only:  # In prediction, none of its settings matter.
        for key in settings.keys() - inspect.signature(function).parameters.keys():
            one_of(key, settings[key])
    result = function(emit, *call.arguments, **settings)
    activation = config.get("activation")
    if activation and emit.written.listings[-1].name == result.name and layer.kind != "Activation":
        emit.written.listings[-1].attributes[PLACE] = Place(path, layer, is_before_activation=True)
    if isinstance(activation, dict) and activation.get("class_name") != "function":  # A layer, such as LeakyReLU(0.1).
        inner = read_structure(activation, emit.written.is_keras3)
        return _write(replace(emit, layer=inner), Invocation([result], {}), path)
    return activate(emit, result, activation["config"] if isinstance(activation, dict) else activation)


def function_of(layer: KerasLayer) -> Callable[..., Symbol] | None:
    if layer.is_custom:
        return None
    if layer.kind in ("TFOpLambda", "SlicingOpLambda"):
        return OPERATIONS.get(str(layer.config.get("function")))
    if layer.kind == "TensorFlowOpLayer":
        return graph_operation
    return (OPERATIONS if layer.is_operation else LAYERS).get(layer.kind)


def _record_shape(written: Written, tensor: Symbol, user: KerasLayer) -> None:
    """What a layer was built for is all that the file says of the output of a Lambda before it."""
    last = written.listings[-1]
    if last.name == tensor.name and last.obstacle:
        shape = _sizes(plain((user.stored.get("build_config") or {}).get("input_shape")))
        last.attributes["_output_shapes"] = (shape,)


def _policy(dtype: Any) -> Any:
    if not isinstance(dtype, dict):
        return dtype or "float32"
    config = dtype.get("config") or {}
    return config.get("name") or config.get("mode") or dtype.get("class_name")


def _sizes(stated: Any) -> Sizes:
    if not isinstance(stated, list) or not all(size is None or type(size) is int for size in stated):
        return None
    return tuple(-1 if size is None else size for size in stated) or None
