"""What Keras 2 notes beside a SavedModel, whose serving graph has lost dropout's rate and batch norm's momentum."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchcorn.errors import some_of
from torchcorn.tf_files.contents import naming, read_message
from torchcorn.tf_files.keras.containers import parsed
from torchcorn.tf_files.keras.stock_layers import TRAINING_ONLY, dropout_settings
from torchcorn.tf_files.keras.structure import plain
from torchcorn.tf_files.nodes import Listing

_METADATA_FILE = "keras_metadata.pb"


@dataclass(frozen=True)
class KerasNotes:
    layers: dict[str, tuple[str, dict[str, Any]] | None] = field(default_factory=dict)  # None where two share a name.
    compiled: dict[str, Any] | None = None

    def mark(self, listing: Listing) -> Listing:
        """None of this changes a prediction."""
        *scopes, own = listing.name.split("/")
        names = ("/".join(scopes[-count:]) for count in (3, 2, 1))  # A layer's name may hold slashes.
        kind, config = next((layer for name in names if (layer := self.layers.get(name))), ("", {}))
        if listing.op.startswith("FusedBatchNorm") and isinstance(config.get("momentum"), float):
            return replace(listing, attributes=listing.attributes | {"momentum": config["momentum"]})
        if listing.op == own == "Identity" and len(listing.inputs) == 1 and (settings := _dropout(kind, config)):
            return replace(listing, op="Dropout", attributes=settings)
        return listing

    @property
    def lost(self) -> tuple[str, ...]:
        """What only training uses, and the serving graph has no place for."""
        found = defaultdict[str, list[str]](list)
        for name, layer in self.layers.items():
            kind, config = layer or ("", {})
            if kind in TRAINING_ONLY or (kind == "Dropout" and not _dropout(kind, config)):
                found["what only training runs:"].append(name)
            if any(value for key, value in config.items() if key.endswith(("_regularizer", "_constraint"))):
                found["the regularizers and constraints of"].append(name)
            if config.get("trainable") is False:
                found["that these were frozen:"].append(name)
        return tuple(f"{what} {some_of(names)}" for what, names in sorted(found.items(), reverse=True))


def read_keras_notes(folder: Path, objects: Any) -> KerasNotes:
    """Before TensorFlow 2.5, they are in the object graph."""
    texts = [node.user.metadata for node in objects.nodes if node.user.metadata]
    if (path := folder / _METADATA_FILE).is_file():
        texts = [node.metadata for node in read_message(path, "KerasObjects").nodes]
    with naming(path if path.is_file() else folder):
        entries = [parsed(text) for text in texts]
    layers: dict[str, tuple[str, dict[str, Any]] | None] = {}
    for entry in entries:
        if isinstance(config := entry.get("config"), dict):
            name = str(entry.get("name"))
            layers[name] = None if name in layers else (str(entry.get("class_name")), config)
    compiled = entries[0].get("training_config") if entries else None
    return KerasNotes(layers, compiled if isinstance(compiled, dict) else None)


def _dropout(kind: str, config: dict[str, Any]) -> dict[str, Any] | None:
    if kind not in ("Dropout", "SpatialDropout2D"):
        return None
    return dropout_settings(kind, config.get("rate"), plain(config.get("noise_shape")))
