"""TorchScript. torch 2.14 deprecates it, so this is the only file that uses it."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from torchcorn.model.predictor import Predictor


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.*")
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


def save(predictor: Predictor, example: Tensor, description: str, path: Path) -> None:
    # The network is traced, which any backbone allows; resizing branches on the input, so it is scripted.
    with _quietly():
        inputs = example[:, :, : predictor.crop[0] or None, : predictor.crop[1] or None].to(predictor.weight_like.dtype)
        predictor.network = torch.jit.trace(predictor.network, inputs, check_trace=False)
        scripted = torch.jit.script(predictor)
        torch.jit.save(scripted, saved := io.BytesIO(), {"torchcorn.json": description})
    # The debugging records hold the call stack of the export, with this machine's paths.
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(zipfile.ZipInfo(name), whole.read(name))


def load(path: Path, device: torch.device) -> tuple[Callable[[Tensor], Tensor], str]:
    files = {"torchcorn.json": b""}
    with _quietly(), path.open("rb") as file:
        return torch.jit.load(file, device, files), files["torchcorn.json"].decode()
