"""Write an export aside, reload it, hold it against the predictor, and only then give it its name."""

from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from torchcorn.atomic import atomic_path
from torchcorn.errors import CheckFailed
from torchcorn.exporting.formats import FORMATS, Description
from torchcorn.exporting.loading import model_from, open_export
from torchcorn.model.predictor import predictor_from
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint

TOLERANCE = 1e-4  # Of the largest output. Runtimes order their sums differently.


def publish(checkpoint: Checkpoint, weights: str, format_name: str, out: Path) -> None:
    model = model_from(checkpoint, weights)
    card = checkpoint.info.card
    info = _without_paths(checkpoint.info)
    description = Description(classes=card.classes, step=model.step, weights=model.weights, info=info)
    height, width, channels = card.shape
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (5, channels, height, width), dtype=torch.uint8, generator=generator)
    with atomic_path(out) as partial, torch.no_grad():
        stock = predictor_from(checkpoint, weights, kernels="stock")
        FORMATS[format_name].save(stock, images[:2].clone(), msgspec.json.encode(description).decode(), partial)
        reloaded = open_export(partial).predictor
        for batch in (images[:1], images[2:]):
            expected = model.predictor(batch).double()
            error = (reloaded(batch) - expected).abs().max() / expected.abs().max().clamp(min=1)
            if not error <= TOLERANCE:
                raise CheckFailed(f"The export differs from the model by {error:.2g}, so {out} was not written.")


def _without_paths(info: RunInfo) -> RunInfo:
    """An export travels, and should not tell where its owner keeps files."""
    recipe = info.recipe
    recipe = replace(recipe, data=replace(recipe.data, labels=None), train=replace(recipe.train, start_from=None))
    return replace(info, recipe=recipe, data=info.data and replace(info.data, source="", packed=None))
