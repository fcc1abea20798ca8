"""The memory that training needs, found before any of it is taken."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from torchcorn.data.randomness import borrowed_generators
from torchcorn.errors import InputError
from torchcorn.model.user_module import blank_images
from torchcorn.runs.card import RunInfo

_SLOTS = {"sgd": 0, "adam": 2, "adamw": 2, "rmsprop": 2}


def refuse_if_too_large(network: nn.Module, info: RunInfo, batch_size: int, device: torch.device) -> None:
    """Count what a step must hold at once. This uses up `network`, which is run on tensors with no memory."""
    recipe, limit = info.recipe, _memory_limit(device)
    trained = _bytes(parameter for parameter in network.parameters() if parameter.requires_grad)
    held = _bytes(network.parameters()) * (2 if recipe.average.decay else 1) + trained * (
        1 + _SLOTS[recipe.optimizer.type]
    )
    if held > limit:
        raise InputError(
            f"The weights, with their gradients, averages and optimizer, need {_gigabytes(held)} of memory, and there "
            f"is {_gigabytes(limit)}. Use a smaller network or smaller images."
        )
    per_image = _bytes_per_image(network, blank_images(info, device="meta"))
    if (needed := held + batch_size * per_image) > limit:
        fitting = int(limit - held) // per_image
        advice = f"Lower train.batch_size to well under {fitting:,}, or use" if fitting > 2 else "Use"
        raise InputError(
            f"A step on {batch_size:,} images needs about {_gigabytes(needed)} of memory, and there is "
            f"{_gigabytes(limit)}. {advice} a smaller network or smaller images."
        )


def _bytes_per_image(network: nn.Module, images: Tensor) -> int:
    """Of the input and of what the backward pass keeps."""
    kept = {images}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.dim() > 1 and len(tensor) % len(images) == 0 and tensor.grad_fn is not None:
            kept.add(tensor)
        return tensor

    # A module whose course depends on its values fails on the way, and is judged by the part before.
    with (
        suppress(Exception),
        borrowed_generators(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        network.to("meta")
        weights = {parameter.untyped_storage() for parameter in network.parameters()}
        try:
            network(images)
        finally:
            kept = {tensor for tensor in kept if tensor.untyped_storage() not in weights}
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in kept}) // len(images)


def _memory_limit(device: torch.device) -> float:
    """The machine's memory, or less where the process or its container is held to less."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":  # It overcommits nothing, so an allocation fails at once.
        return float("inf")
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(limit for limit in limits if limit > 0)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
