"""Single-file ONNX. Its runtimes choose their own layouts and algorithms, so the graph is left plain."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from torchcorn.errors import InputError, import_extra
from torchcorn.exporting.blueprint import Parts
from torchcorn.exporting.description import checksum_of
from torchcorn.exporting.program import export_program
from torchcorn.runs.card import ModelCard

OPSET = 18


def require_packages() -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "ONNX")


def save(
    network: nn.Module, card: ModelCard, images: Tensor, describe: Callable[[Parts], str], resizes: bool = True
) -> bytes:
    program = torch.onnx.export(
        export_program(network, card, resizes),
        input_names=["images"],
        output_names=["values" if card.task == "regression" else "logits"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"} if resizes else {0: "batch"},),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    for graph in program.model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()  # The exporter's notes, which are larger than a small network.
        for name in [name for name, value in graph.initializers.items() if not value.uses()]:
            del graph.initializers[name]  # onnxruntime would warn of each.
    program.model.ir_version = 8  # The least that holds this opset, so that older runtimes take the file.
    model = program.model_proto
    description = describe(parts := _parts(model))
    entries = {"classes": msgspec.json.encode(card.classes).decode(), "torchcorn.json": description}
    for key, value in (entries | {"torchcorn.checksums": " ".join(_checksums(description, parts))}).items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def read(path: Path) -> tuple[str, Parts]:
    with path.open("rb") as file:
        if file.read(1) != b"\x08":
            raise ValueError("An ONNX file opens with its version field.")
    model = import_extra("onnx", "onnx", "ONNX").load_from_string(path.read_bytes())
    entries, parts = {entry.key: entry.value for entry in model.metadata_props}, _parts(model)
    description = entries["torchcorn.json"]
    graph, everything = _checksums(description, parts)
    written = entries.get("torchcorn.checksums", "").split()
    if graph in written and everything not in written:  # With another graph, a tool such as a quantiser has edited it.
        raise InputError(f"{path} is damaged (checksum mismatch). Export it again.")
    return description, parts


def load(path: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    if device.type != "cpu":
        raise InputError(f"{path} needs onnxruntime, which torchcorn runs on the CPU only.")
    runtime = import_extra("onnxruntime", "onnx", "ONNX")
    session = runtime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def _parts(model: Any) -> dict[str, bytes]:
    parts = {f"tensors/{tensor.name}": tensor.raw_data for tensor in model.graph.initializer}
    return parts | {"graph": b"".join(node.SerializeToString() for node in model.graph.node)}


def _checksums(description: str, parts: Parts) -> tuple[str, str]:
    """Of the graph and of everything, as ONNX has none of its own."""
    return str(zlib.crc32(parts["graph"])), str(zlib.crc32(description.encode(), checksum_of(parts)))
