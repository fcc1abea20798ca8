"""The corn network's forward pass from uint8 pixels, for a batch and for one image."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

from tools.benchmarks.pairs import race, show
from tools.benchmarks.training import Case, prepare, tensorflow_trainer


def our_forward(model, folder, count, calls, kernels=None):
    import torch

    import torchcorn

    predictor = torchcorn.load(model)
    if kernels:
        predictor.network = torchcorn.accelerate(predictor.network, kernels)
    images = torch.from_numpy(np.load(folder / "arrays.npz")["images"][:count]).permute(0, 3, 1, 2)
    return torch.no_grad()(lambda: [predictor(images) for _ in range(calls)])


def tensorflow_forward(folder, count, calls):
    trainer = tensorflow_trainer(Case(), folder)
    feed = {trainer.inputs: np.load(folder / "arrays.npz")["images"][:count].astype(np.float32), trainer.keep: 1.0}
    return lambda: [trainer.session.run(trainer.logits, feed) for _ in range(calls)]


@click.command("prediction", help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True), help="A folder of real photos.")
@click.option("--rounds", default=7, show_default=True)
def command(data, rounds):
    import torchcorn

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        prepare(Case(), data, folder)
        run = folder / "run"
        torchcorn.train("corn-tutorial", folder / "train.tfrecords", run, [*Case().overrides, "train.steps=1"])
        for count, calls in ((100, 1), (1, 10)):
            contenders = {
                "torchcorn": partial(our_forward, run, folder, count, calls),
                "TensorFlow": partial(tensorflow_forward, folder, count, calls),
                "stock torch": partial(our_forward, run, folder, count, calls, "stock"),
            }
            show(f"batch {count}, {calls} calls a turn", race(contenders, rounds), count * calls, "images")
