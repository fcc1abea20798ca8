"""Which of a Keras file's arrays belongs to which layer."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from torchcorn.tf_files.keras.containers import NamedArrays
from torchcorn.tf_files.keras.structure import KerasLayer
from torchcorn.tf_files.tensors import Damaged

STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_KERNELS = {
    "Dense": ["kernel"],
    "Conv2D": ["kernel"],
    "DepthwiseConv2D": ["depthwise_kernel"],
    "SeparableConv2D": ["depthwise_kernel", "pointwise_kernel"],
}
_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies", "_operations")

Slot = tuple[KerasLayer, str]


def roles(layer: KerasLayer) -> list[str]:
    """The weights of a layer that can be imported, in Keras's order."""
    config = layer.config
    if layer.is_custom or layer.is_operation:
        return []
    if layer.kind in _KERNELS:
        return _KERNELS[layer.kind] + ["bias"] * bool(config.get("use_bias", True))
    if layer.kind in ("BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization", "LayerNormalization"):
        learned = ["gamma"] * bool(config.get("scale", True)) + ["beta"] * bool(config.get("center", True))
        return learned + ([] if layer.kind == "LayerNormalization" else ["moving_mean", "moving_variance"])
    if layer.kind == "Normalization" and config.get("mean") is None:
        return ["mean", "variance", "count"]
    return ["alpha"] if layer.kind == "PReLU" else []


def assign_by_layer(model: KerasLayer, by_layer: Mapping[str, NamedArrays], is_keras3: bool) -> None:
    """HDF5 has a list for each of the model's own layers. A nested model's holds all that is in it."""
    for layer in model.layers or ():
        arrays = by_layer.get(layer.name, [])
        if layer.layers is None:
            _give(layer, [array for _, array in arrays])
        elif not _assign_by_name(layer, arrays):
            _assign_by_order(layer, arrays, is_keras3)


def assign_by_path(model: KerasLayer, by_path: Mapping[str, np.ndarray | None], is_keras3: bool, at: str = "") -> None:
    """An archive numbers a model's layers by their class, as in layers/conv2d_1/vars/0."""
    groups = {tuple(path[len(at) :].split("/")[:2]) for path in by_path if path.startswith(at)}
    holder = next((name for name in _LISTS_OF_LAYERS if any(group[0] == name and group[1:] for group in groups)), "")
    stored: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted((group[1] for group in groups if group[0] == holder and group[1:]), key=lambda n: (len(n), n)):
        stored[re.sub(r"_[0-9]+$", "", name)].append(name)
    kinds: defaultdict[str, list[KerasLayer]] = defaultdict(list)
    for layer in model.layers or ():
        if not layer.is_operation and (is_keras3 or not _is_assigned(layer)):
            kinds[re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.kind).lower()].append(layer)
    names: dict[KerasLayer, str] = {}
    for kind, layers in kinds.items():
        if is_keras3:
            names |= {layer: f"{kind}_{number}" if number else kind for number, layer in enumerate(layers)}
        elif len(stored[kind]) == len(layers):  # Keras 2 may leave gaps in its numbers.
            names |= dict(zip(layers, stored[kind], strict=True))
    for layer in filter(names.__contains__, model.layers or ()):
        place = f"{at}{holder}/{names[layer]}/"
        if layer.layers is not None:
            assign_by_path(layer, by_path, is_keras3, place)
        elif not layer.weights:
            arrays: list[np.ndarray] = []
            while (array := by_path.get(f"{place}vars/{len(arrays)}")) is not None:
                arrays.append(array)
            _give(layer, arrays)


def _is_assigned(layer: KerasLayer) -> bool:
    weighted = [leaf for leaf in layer.leaves() if roles(leaf)]
    return bool(weighted) and all(leaf.weights for leaf in weighted)


def _give(layer: KerasLayer, arrays: list[np.ndarray]) -> None:
    """A layer with another number of weights gets none, which stops an import that reaches it."""
    if len(arrays) == len(names := roles(layer)):
        layer.weights.update(zip(names, arrays, strict=True))


def _assign_by_name(model: KerasLayer, arrays: NamedArrays) -> bool:
    """Whether the names decide it. They say more than the order, which depends on what was frozen at the time."""
    owners: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    for name, array in arrays:
        owners[name.rpartition("/")[0]].append(array)
    endings: defaultdict[str, list[str]] = defaultdict(list)
    for owner in owners:
        parts = owner.split("/")[-8:]
        for start in range(len(parts)):
            endings["/".join(parts[start:])].append(owner)
    layers = list({id(layer.weights): layer for layer in model.leaves() if roles(layer)}.values())
    found = [endings[layer.name] for layer in layers]
    if any(len(owner) != 1 for owner in found) or len({owner[0] for owner in found}) < len(layers):
        return False
    for layer, (owner,) in zip(layers, found, strict=True):
        _give(layer, owners[owner])
    return True


def _assign_by_order(model: KerasLayer, arrays: NamedArrays, is_keras3: bool) -> None:
    trained, fixed = _in_order(model, is_keras3)
    slots = list({(id(layer.weights), role): (layer, role) for layer, role in trained + fixed}.values())
    if len(slots) != len(arrays) or not all(
        role.rpartition("_")[2] in name.rpartition("/")[2] or "variable" in name.lower()
        for (_, role), (name, _) in zip(slots, arrays, strict=True)
    ):
        raise Damaged(f"neither the names nor the order of the weights of {model.name} say which layer each is for")
    for (layer, role), (_, array) in zip(slots, arrays, strict=True):
        layer.weights[role] = array


def _in_order(layer: KerasLayer, is_keras3: bool) -> tuple[list[Slot], list[Slot]]:
    """The trainable weights and the others, as Keras lists them."""
    trained = [(layer, role) for role in roles(layer) if role not in STATISTICS]
    fixed = [(layer, role) for role in roles(layer) if role in STATISTICS]
    for inner in layer.layers or ():
        more = _in_order(inner, is_keras3)
        trained, fixed = trained + more[0], fixed + more[1]
    if layer.is_trainable:
        return trained, fixed
    return [], [(leaf, role) for leaf in layer.leaves() for role in roles(leaf)] if is_keras3 else trained + fixed
