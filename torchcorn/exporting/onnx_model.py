"""Single-file ONNX, for images of the model's size in batches of any size."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from torchcorn.errors import InputError, import_extra
from torchcorn.exporting.program import export_program
from torchcorn.model.predictor import Predictor


def save(predictor: Predictor, example: Tensor, description: str, path: Path) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "ONNX")
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            # onnxruntime has no float64 convolution.
            program = torch.onnx.export(
                export_program(predictor.float(), example),
                input_names=["images"],
                output_names=["values" if predictor.is_regression else "logits"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    program.model.metadata_props["classes"] = msgspec.json.encode(predictor.classes).decode()
    program.model.metadata_props["torchcorn.json"] = description
    path.write_bytes(program.model_proto.SerializeToString())


def load(path: Path, device: torch.device) -> tuple[Callable[[Tensor], Tensor], str]:
    if device.type != "cpu":
        raise InputError("torchcorn runs ONNX files on the CPU only.")
    runtime = import_extra("onnxruntime", "onnx", "ONNX")
    session = runtime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])

    return run, session.get_modelmeta().custom_metadata_map.get("torchcorn.json", "")
