"""torch.export programs (.pt2), for images of the model's size in batches of any size."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from torchcorn.model.predictor import Predictor


def export_program(predictor: Predictor, example: Tensor) -> "torch.export.ExportedProgram":
    program = torch.export.export(predictor, (example,), dynamic_shapes=({0: torch.export.Dim("batch", min=1)},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would carry this machine's paths into the file.
    return program


def save(predictor: Predictor, example: Tensor, description: str, path: Path) -> None:
    with path.open("wb") as file:
        torch.export.save(export_program(predictor, example), file, extra_files={"torchcorn.json": description})


def load(path: Path, device: torch.device) -> tuple[Callable[[Tensor], Tensor], str]:
    from torch.export.passes import move_to_device_pass

    files = {"torchcorn.json": ""}
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        program = torch.export.load(file, extra_files=files)
    return move_to_device_pass(program, device).module(), files["torchcorn.json"]
