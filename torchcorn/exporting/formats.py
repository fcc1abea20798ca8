"""The export formats, and the description that each file carries."""

from types import ModuleType

import msgspec

from torchcorn.exporting import onnx_model, program, torchscript
from torchcorn.runs.card import RunInfo

EXPORT_VERSION = 1

# Each module has `save` and `load`.
FORMATS: dict[str, ModuleType] = {"torchscript": torchscript, "pt2": program, "onnx": onnx_model}
SUFFIXES = {".pt": "torchscript", ".pth": "torchscript", ".pt2": "pt2", ".onnx": "onnx"}


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """Stored in each export as torchcorn.json."""

    version: int = EXPORT_VERSION
    classes: tuple[str, ...]
    step: int
    weights: str
    info: RunInfo
