"""TensorFlow image models in PyTorch: the same files and the same numbers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchcorn.comparing.compare import compare as compare
    from torchcorn.data.dataset import TFRecordDataset as TFRecordDataset
    from torchcorn.errors import CheckFailed as CheckFailed
    from torchcorn.errors import InputError as InputError
    from torchcorn.evaluation.evaluate import evaluate as evaluate
    from torchcorn.evaluation.predict import predict as predict
    from torchcorn.exporting.export import export as export
    from torchcorn.exporting.loading import load as load
    from torchcorn.importing.import_tf import import_tf as import_tf
    from torchcorn.kernels.accelerate import accelerate as accelerate
    from torchcorn.model.build import build_model as build_model
    from torchcorn.packing.pack import pack as pack
    from torchcorn.records.format.examples import read_examples as read_examples
    from torchcorn.records.inspection.verify import verify as verify
    from torchcorn.reporting.page import report as report
    from torchcorn.training.train import train as train

__version__ = "0.2.0"

# Names load on first use, so that commands which need no torch never import it.
_HOMES = {
    "CheckFailed": "errors",
    "InputError": "errors",
    "TFRecordDataset": "data.dataset",
    "accelerate": "kernels.accelerate",
    "build_model": "model.build",
    "compare": "comparing.compare",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "import_tf": "importing.import_tf",
    "load": "exporting.loading",
    "pack": "packing.pack",
    "predict": "evaluation.predict",
    "read_examples": "records.format.examples",
    "report": "reporting.page",
    "train": "training.train",
    "verify": "records.inspection.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchcorn' has no attribute {name!r}")
    return getattr(import_module(f"torchcorn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
