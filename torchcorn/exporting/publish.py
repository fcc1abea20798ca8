"""Write an export aside, reload it, hold it against the predictor, and only then give it its name."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from io import StringIO
from pathlib import Path

import msgspec
import torch
from torch import nn

from torchcorn.atomic import atomic_path
from torchcorn.errors import CheckFailed, InputError, is_out_of_memory
from torchcorn.exporting import onnx_model, program, torchscript
from torchcorn.exporting.blueprint import Parts, blueprint_of
from torchcorn.exporting.capture import capture
from torchcorn.exporting.checking import check_export, photo_like
from torchcorn.exporting.description import Description, checksum_of
from torchcorn.exporting.loading import open_export, runtime_of
from torchcorn.model.predictor import predictor_from
from torchcorn.model.user_module import ModuleSource
from torchcorn.runs.card import without_private
from torchcorn.runs.checkpoint import Checkpoint

WRITERS: dict[str, Callable[..., bytes]] = {
    "torchscript": torchscript.save,
    "pt2": program.save,
    "onnx": onnx_model.save,
    "onnx-fixed": partial(onnx_model.save, resizes=False),
}


def publish(checkpoint: Checkpoint, weights: str, format: str, out: Path, module: ModuleSource | None = None) -> None:
    card = checkpoint.info.card
    reference, network = (predictor_from(checkpoint, weights, module, "stock") for _ in range(2))
    network.fit = nn.Identity()  # Each format resizes in front of it.
    if format.startswith("onnx"):
        onnx_model.require_packages()
        network.float()  # onnxruntime has no float64 convolution.
    images, graph = photo_like(4, *card.shape), None

    def describe(parts: Parts) -> str:
        description = Description(
            classes=card.classes,
            step=checkpoint.step,
            weights=weights if checkpoint.averages else "raw",
            info=without_private(checkpoint.info),
            checksum=checksum_of(parts),
            blueprint=graph and blueprint_of(graph, parts),
        )
        return msgspec.json.encode(description).decode()

    with atomic_path(out) as aside, torch.no_grad():
        with _converting(format):
            with suppress(Exception):  # TorchScript may still compile it, and the other formats will say why not.
                graph = capture(network, images[:2].clone())
            data = WRITERS[format](graph or network, card, images, describe)
        aside.write_bytes(data)
        with _converting(format):
            served = runtime_of(aside).load(aside, torch.device("cpu"))
            check_export(served, reference, out, resizes=format != "onnx-fixed")
        if graph:
            check_export(open_export(aside).predictor, reference, out, resizes=False)


@contextmanager
def _converting(format: str) -> Iterator[None]:
    """Turn the pages that torch's converters print and raise into one message."""
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:  # A module's own code may raise anything.
        if isinstance(error, CheckFailed) or is_out_of_memory(error):
            raise
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
        reason = next((line.strip() for line in str(cause).splitlines() if line.strip()), "")[:300]
        needs = "torch.export or torch.jit.script" if format == "torchscript" else "torch.export"
        raise InputError(
            f"The module cannot be exported as {format}. It must suit {needs}, for batches of any size. "
            f"{type(cause).__name__}: {reason}"
        ) from error
    finally:
        logging.disable(silenced)
