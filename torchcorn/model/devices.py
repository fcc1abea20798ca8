"""The device that a user asks for."""

import logging
import os

import torch

from torchcorn.errors import InputError

logger = logging.getLogger(__name__)


def open_device(name: str) -> torch.device:
    """cpu, mps, cuda:N, or cuda, which under torchrun is the rank's own GPU."""
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise InputError(f"The device is {name!r}, but should be cpu, cuda, cuda:N or mps.")
    if kind == "cpu":
        return torch.device("cpu")
    index = int(number or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if index >= (count := getattr(torch, kind).device_count()):
        raise InputError(f"There is no device {kind}:{index}; torch sees {count} of that kind. Use --device cpu.")
    if kind == "cuda":
        torch.cuda.set_device(index)
    return torch.device(kind, index)


def warn_if_bfloat16_is_slow(device: torch.device) -> None:
    if device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        logger.warning("This CPU has no bfloat16 arithmetic, so train.precision=float32 is much faster on it.")
