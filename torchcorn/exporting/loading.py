"""Opening a model, whether it is a run, a checkpoint or an export."""

import logging
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import msgspec
import torch
from torch import Tensor, nn

from torchcorn.errors import InputError, is_out_of_memory
from torchcorn.exporting import archive, onnx_model, program, torchscript
from torchcorn.exporting.blueprint import FollowBlueprint
from torchcorn.exporting.description import EXPORT_VERSION, Description, checksum_of
from torchcorn.kernels.accelerate import accelerate
from torchcorn.model.devices import open_device
from torchcorn.model.predictor import Predictor, predictor_from
from torchcorn.model.resizing import FitImages
from torchcorn.model.user_module import ModuleSource
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import open_checkpoint, run_of, tensorflow_hint

logger = logging.getLogger(__name__)


class ExportedPredictor(nn.Module):
    """An export behind the same interface as a `Predictor`."""

    def __init__(self, function: Callable[[Tensor], Tensor], card: ModelCard) -> None:
        super().__init__()
        self.fit = FitImages(card.shape, card.resize.fit, card.resize.filter)
        self.card, self.classes = card, list(card.classes)
        # A program is not made a child module, as it refuses `eval()`.
        self._run = function if isinstance(function, FollowBlueprint) else partial(function)

    def forward(self, images: Tensor) -> Tensor:
        return self._run(self.fit(images))


@dataclass(frozen=True)
class OpenModel:
    predictor: Predictor | ExportedPredictor
    info: RunInfo
    step: int
    weights: str  # "ema" or "raw": what it really holds.
    device: torch.device


def load(
    model: str | os.PathLike[str], weights: str = "ema", device: str = "cpu", module: ModuleSource | None = None
) -> Predictor | ExportedPredictor:
    """A run, checkpoint or export as an nn.Module from uint8 NCHW pixels to logits or values, with `classes`.

    A run of your own module needs that `module` again. An export holds its own network, and does not use it.
    """
    return open_model(model, weights, device, module).predictor


def open_model(
    source: str | os.PathLike[str], weights: str = "ema", device: str = "cpu", module: ModuleSource | None = None
) -> OpenModel:
    path = Path(source)
    if path.is_file() and path.suffix != ".safetensors":
        model = open_export(path, device)
        if weights == "raw" != model.weights:
            raise InputError(f"{path} is an export, and holds only the averaged weights. Give its run instead.")
        return model
    checkpoint = open_checkpoint(path)
    if path.is_dir() and checkpoint.info.data:
        recipe = checkpoint.info.recipe
        newest = (recipe.train.patience is not None and run_of(path).newest()) or checkpoint
        if not newest.is_last:
            logger.info("%s is unfinished, at step %d of %d.", path, newest.step, recipe.last_step)
    return model_from(checkpoint, weights, device, module)


def model_from(
    checkpoint: Checkpoint, weights: str, device: str = "cpu", module: ModuleSource | None = None
) -> OpenModel:
    target = open_device(device)
    predictor = predictor_from(checkpoint, weights, module)
    predictor = (predictor.float() if target.type == "mps" else predictor).to(target)
    return OpenModel(predictor, checkpoint.info, checkpoint.step, weights if checkpoint.averages else "raw", target)


def open_export(path: Path, device: str = "cpu") -> OpenModel:
    """Where the file's blueprint still describes it, that runs on the fast kernels, and its program is not loaded."""
    target = open_device(device)
    try:
        text, parts = (archive if zipfile.is_zipfile(path) else onnx_model).read(path)
        description = _description(text, path)
        function: Callable[[Tensor], Tensor]
        if description.blueprint and description.checksum == checksum_of(parts):
            function = FollowBlueprint(description.blueprint, parts).to(target)
            function = accelerate(function, description.info.recipe.train.kernels)
        else:
            function = runtime_of(path).load(path, target)
    except Exception as error:  # Each runtime has its own errors for a file that it cannot read.
        if isinstance(error, InputError | OSError) or is_out_of_memory(error):
            raise
        raise _not_ours(path) from error
    predictor = ExportedPredictor(function, description.info.card).eval()
    return OpenModel(predictor, description.info, description.step, description.weights, target)


def runtime_of(path: Path) -> ModuleType:
    """The content decides, since --format allows any file name."""
    if not zipfile.is_zipfile(path):
        return onnx_model
    with zipfile.ZipFile(path) as file:
        return program if any(name.endswith("/archive_format") for name in file.namelist()) else torchscript


def _description(text: str, path: Path) -> Description:
    if (version := msgspec.json.decode(text)["version"]) > EXPORT_VERSION:
        raise InputError(
            f"{path} has export format {version}, and this torchcorn reads up to {EXPORT_VERSION}. Upgrade torchcorn."
        )
    return msgspec.json.decode(text, type=Description)


def _not_ours(path: Path) -> InputError:
    return InputError(f"{path} is not a torchcorn run, checkpoint or export, or it is damaged.{tensorflow_hint(path)}")
