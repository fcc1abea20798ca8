"""timm's networks through `accelerate`: a training step beside torch, or prediction beside the inference engines."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import click

from tools.benchmarks.pairs import race, show

MODELS = ["resnet18", "resnet50", "densenet121", "mobilenetv3_large_100", "efficientnet_b0"]
CLASSES = 10


def network(name, batch, size, way):
    """The model, in one of the ways to run it on torch, and a generated batch."""
    import timm
    import torch

    import torchcorn

    torch.manual_seed(0)
    config = timm.models.get_pretrained_cfg(name)
    fixed = {"img_size": size} if config and config.fixed_input_size else {}
    model, images = timm.create_model(name, num_classes=CLASSES, **fixed), torch.randn(batch, 3, size, size)
    if way == "torchcorn":
        return torchcorn.accelerate(model), images
    if way != "stock torch":
        model = model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    return torch.compile(model) if way == "torch.compile" else model, images


def step(name, batch, size, way):
    import torch

    model, images = network(name, batch, size, way)
    labels = torch.arange(batch) % CLASSES
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)

    def work():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    work()  # The optimizer makes its state in the first step.
    return work


def prediction(name, batch, size, way):
    import torch

    model, images = network(name, batch, size, way)
    return torch.no_grad()(partial(model.eval(), images))


def write_onnx(model, images, path):
    """The plain network for one batch size, which lets an engine plan best."""
    import numpy as np
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (images,), path, input_names=["images"], dynamo=False)
    np.save(path.with_suffix(".npy"), images.contiguous().numpy())


def onnxruntime_prediction(path):
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"images": np.load(path.with_suffix(".npy"))})


def openvino_prediction(path, hint):
    """In float32: by itself, OpenVINO would take bfloat16 on a CPU that has it."""
    import numpy as np

    # Importing OpenVINO would import its converter, which sends telemetry. The runtime reads ONNX without it.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    core, images = openvino.Core(), np.load(path.with_suffix(".npy"))
    model, settings = core.read_model(path), {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": hint}
    if hint == "LATENCY":
        return partial(core.compile_model(model, "CPU", settings).create_infer_request().infer, [images])
    # For throughput, each stream takes its own part of the batch.
    streams = core.compile_model(model, "CPU", settings).get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    parts = np.split(images, np.gcd(streams, len(images)))
    model.reshape(parts[0].shape)
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", settings))

    def work():
        for part in parts:
            queue.start_async([part])
        queue.wait_all()

    return work


def engines(path):
    return {
        "onnxruntime": partial(onnxruntime_prediction, path),
        "OpenVINO, latency": partial(openvino_prediction, path, "LATENCY"),
        "OpenVINO, throughput": partial(openvino_prediction, path, "THROUGHPUT"),
    }


@click.command("networks", help=f"{__doc__} MODELS are any of timm's; by default {', '.join(MODELS)}.")
@click.argument("models", nargs=-1)
@click.option("--predict", is_flag=True, help="Time prediction, not a training step.")
@click.option("--stock-only", is_flag=True, help="Time only the same module without `accelerate` beside it.")
@click.option("--batch", default=32, show_default=True)
@click.option("--size", default=128, show_default=True)
@click.option("--rounds", default=7, show_default=True)
def command(models, predict, stock_only, batch, size, rounds):
    peers = ["stock torch"] if stock_only else ["channels-last torch", *([] if predict else ["torch.compile"])]
    for name in models or MODELS:
        work = partial(prediction if predict else step, name, batch, size)
        contenders = {way: partial(work, way) for way in ["torchcorn", *peers]}
        with tempfile.TemporaryDirectory() as scratch:
            if predict and not stock_only:
                path = Path(scratch, "model.onnx")
                write_onnx(*network(name, batch, size, "stock torch"), path)
                contenders |= engines(path)
            title = f"{name} {'prediction' if predict else 'step'}, batch {batch} at {size}x{size}"
            show(title, race(contenders, rounds), batch, "images")
