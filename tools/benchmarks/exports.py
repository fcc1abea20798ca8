"""Exports on their own runtimes against onnxruntime on the plain network, and in torchcorn against their run."""

import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

from tools.benchmarks.pairs import race, show


def standing_alone(path, pixels):
    import torch

    with warnings.catch_warnings(action="ignore"):
        model = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    work = partial(torch.no_grad()(model), torch.from_numpy(pixels))
    work(), work()  # TorchScript profiles its first calls.
    return work


def on_onnxruntime(path, pixels, piece, streams=1):
    """`piece` images a call. Several streams have a thread each."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if streams > 1 else threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = [{"images": pixels[start : start + piece]} for start in range(0, len(pixels), piece)]
    each = ThreadPoolExecutor(streams).map if streams > 1 else map
    return lambda: list(each(partial(session.run, None), feeds))


def in_torchcorn(model, pixels):
    import torch

    import torchcorn

    images = torch.from_numpy(pixels).contiguous(memory_format=torch.channels_last)
    return partial(torch.no_grad()(torchcorn.load(model)), images)


def threads():
    return int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))


@click.command("exports", help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True), help="A folder of real photos.")
@click.option("--recipe", default="corn-tutorial", show_default=True)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE")
@click.option("--batch", default=100, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--everything", is_flag=True, help="Also time .pt2 and ONNX, and each export in torchcorn.")
def command(data, recipe, overrides, batch, rounds, everything):
    import torch

    import torchcorn
    from torchcorn.kernels.accelerate import accelerate
    from torchcorn.records.photos import load_photos, photo_files

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        run, plain_onnx, plain_script = folder / "run", folder / "plain.onnx", folder / "plain.pt"
        torchcorn.train(recipe, data, run, ["train.steps=1", "train.folds=0", *overrides])
        exports = {
            suffix: torchcorn.export(run, folder / f"model{suffix}")
            for suffix in (".pt", ".pt2", ".onnx")[: 3 if everything else 1]
        }

        plain = torchcorn.load(run)
        photos = np.stack(list(load_photos(photo_files(Path(data))[:batch], plain.card.resize)))
        pixels = np.ascontiguousarray(photos.transpose(0, 3, 1, 2))
        plain.fit, plain.network = torch.nn.Identity(), accelerate(plain.network, "stock")
        with warnings.catch_warnings(action="ignore"):
            example = torch.from_numpy(pixels[:2])
            torch.jit.trace(plain, example).save(plain_script)
            axes = {"images": {0: "batch"}}
            torch.onnx.export(plain, (example,), plain_onnx, input_names=["images"], dynamic_axes=axes, dynamo=False)

        for images, turns in ((pixels, rounds), (pixels[:1], 4 * rounds)):
            count = len(images)
            contenders = {
                "our .pt": partial(standing_alone, exports[".pt"], images),
                "plain TorchScript": partial(standing_alone, plain_script, images),
                "onnxruntime": partial(on_onnxruntime, plain_onnx, images, count),
            }
            if count > 1:
                contenders["onnxruntime, by image"] = partial(on_onnxruntime, plain_onnx, images, 1)
                contenders["onnxruntime, by core"] = partial(on_onnxruntime, plain_onnx, images, 1, threads())
            if everything:
                contenders["our .pt2"] = partial(standing_alone, exports[".pt2"], images)
                contenders["our .onnx"] = partial(on_onnxruntime, exports[".onnx"], images, count)
            show(f"{recipe} alone, batch {count}", race(contenders, turns), count, "images")
        if everything:
            models = {"run": run, **exports}
            contenders = {name: partial(in_torchcorn, model, pixels) for name, model in models.items()}
            show(f"{recipe} in torchcorn, batch {len(pixels)}", race(contenders, rounds), len(pixels), "images")
