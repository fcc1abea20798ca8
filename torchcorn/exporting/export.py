"""`export`: choose the format. It lives here because one of them is a TensorFlow checkpoint."""

import os
from pathlib import Path

from torchcorn.errors import InputError
from torchcorn.exporting.formats import FORMATS, SUFFIXES
from torchcorn.exporting.publish import publish
from torchcorn.runs.folder import open_checkpoint


def export(
    run: str | os.PathLike[str], out: str | os.PathLike[str], format: str | None = None, weights: str = "ema"
) -> Path:
    """Write the run's newest checkpoint as `torchscript`, `pt2`, `onnx` or `tf1`, or as `out`'s suffix says."""
    target = Path(out)
    format = format or SUFFIXES.get(target.suffix.lower())
    if format not in (*FORMATS, "tf1"):
        raise InputError(f"End {out} in .pt, .pt2 or .onnx, or pass --format with one of {', '.join(FORMATS)}, tf1.")
    checkpoint = open_checkpoint(run)
    if format == "tf1":
        from torchcorn.exporting.tf1 import export_tf

        return export_tf(checkpoint, target)
    if target.is_dir() or target.suffix == ".safetensors":
        raise InputError(f"{out} is a folder or a checkpoint's name. Give a file name such as model.pt.")
    publish(checkpoint, weights, format, target)
    return target
