"""`export`: choose the format."""

import os
from dataclasses import replace
from pathlib import Path

from torchcorn.data.history import with_history
from torchcorn.errors import InputError
from torchcorn.exporting.publish import WRITERS, publish
from torchcorn.model.user_module import ModuleSource
from torchcorn.runs.folder import open_checkpoint, run_of

FORMATS = (*WRITERS, "source", "tf1")
_SUFFIXES = {".pt": "torchscript", ".pth": "torchscript", ".pt2": "pt2", ".onnx": "onnx", ".py": "source"}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str | None = None,
    weights: str = "ema",
    module: ModuleSource | None = None,
) -> Path:
    """Write a run as `torchscript`, `pt2`, `onnx`, `onnx-fixed`, `source` or `tf1`, or as `out`'s suffix says.

    A run of your own module needs that `module` here, and its export then needs nothing.
    """
    target = Path(out)
    format = format or _SUFFIXES.get(target.suffix.lower())
    if format not in FORMATS:
        raise InputError(f"End {out} in .pt, .pt2, .onnx or .py, or pass --format with one of {', '.join(FORMATS)}.")
    checkpoint = open_checkpoint(run)
    model = checkpoint.info.recipe.model
    if format not in WRITERS and (module is not None or not model.layers or model.has_backbone):
        raise InputError(
            f"The {format} format spells out a recipe's layers. "
            "Export a backbone or your own module as .pt, .pt2 or .onnx."
        )
    if format == "tf1":
        from torchcorn.exporting.tf1 import export_tf

        if weights != "ema":
            raise InputError(
                "A TensorFlow 1 checkpoint holds both the weights and their averages. Leave --weights out."
            )
        return export_tf(checkpoint, target)
    if target.is_dir() or target.suffix == ".safetensors":
        raise InputError(f"{out} is a folder or a checkpoint's name. Give a file name such as model.pt.")
    if format == "source":
        from torchcorn.exporting.source.script import export_source

        return export_source(checkpoint, weights, target)
    checkpoint = replace(checkpoint, info=with_history(checkpoint.info, run_of(run)))
    publish(checkpoint, weights, format, target, module)
    return target
