"""The device that a user asks for."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchcorn.errors import InputError

logger = logging.getLogger(__name__)

_BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16", "sve_bf16")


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


@contextmanager
def full_float32(device: torch.device | str) -> Iterator[None]:
    """Within this, float32 on CUDA is float32. By default cuDNN rounds a convolution's inputs to TF32's ten bits."""
    is_cuda = torch.device(device).type == "cuda"
    backends: Any = torch.backends  # Its switches are not in torch's type stubs.
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul] if is_cuda else []
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def warn_if_bfloat16_is_slow(device: torch.device) -> None:
    if device.type == "cpu" and not any(map(torch.cpu.get_capabilities().get, _BFLOAT16_INSTRUCTIONS)):
        logger.warning("This CPU has no bfloat16 arithmetic, so train.precision=float32 is much faster on it.")
