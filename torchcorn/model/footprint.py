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
from torchcorn.recipe.layer_rules import pair
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import RunInfo

_SLOTS = {"sgd": 0, "adam": 2, "adamw": 2, "rmsprop": 2}


def refuse_giant_images(recipe: Recipe, device: torch.device) -> None:
    """Before photos are packed at that size. The count is a floor, since records may keep a smaller size."""
    (height, width), count = pair(recipe.data.size), min(recipe.train.batch_size, 32)
    needed = count * height * width * recipe.data.channels * 6  # As read, as augmented, and as floats.
    if needed > (limit := _memory_limit(device)):
        raise InputError(
            f"data.size is {height}x{width}, and {count} such images need {_gigabytes(needed)} of memory, where there "
            f"is {_gigabytes(limit)}. Use a smaller size."
        )


def refuse_if_too_large(network: nn.Module, info: RunInfo, batch_size: int, device: torch.device) -> None:
    """Count what a step must hold at once. This uses up `network`, which is run on tensors with no memory."""
    recipe, limit = info.recipe, _memory_limit(device)
    trained = _bytes(parameter for parameter in network.parameters() if parameter.requires_grad)
    stored = _bytes(network.parameters()) * (2 if recipe.average.decay else 1) + trained * _SLOTS[recipe.optimizer.type]
    held = stored + trained
    if (most := max(held, 3 * stored if device.type == "cpu" else 0)) > limit:  # Saving makes two copies.
        raise InputError(
            f"The weights, with their averages and optimizer, need {_gigabytes(most)} of memory to train and save, and "
            f"there is {_gigabytes(limit)}. Use a smaller network or smaller images."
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
