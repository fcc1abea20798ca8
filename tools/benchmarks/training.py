"""A whole training step through `train`, beside TensorFlow, stock torch and the plain port."""

import dataclasses
import os
import queue
import tempfile
import threading
from functools import partial
from pathlib import Path

import click
import numpy as np

from tools.benchmarks.pairs import race, show

# At the tutorial's own rate every hidden unit dies at once, and all-zero gradients would flatter the kernels.
CORN_RATE = 1e-6


@dataclasses.dataclass(frozen=True)
class Case:
    recipe: str = "corn-tutorial"
    shape: tuple[int, int, int] = (128, 128, 3)
    batch_size: int = 100
    channels: tuple[int, int] = (64, 128)
    steps: int = 1  # In each timed turn.

    @property
    def is_corn(self):
        return self.recipe == "corn-tutorial"

    @property
    def overrides(self):
        corn = [f"model.layers.conv{at}.channels={count}" for at, count in enumerate(self.channels, start=1)]
        corn.append(f"optimizer.learning_rate={CORN_RATE}")
        return [f"train.batch_size={self.batch_size}", "data.validation_first=0", *(corn if self.is_corn else [])]


CASES = {
    "corn-tutorial": Case(),
    "64x64": Case(shape=(64, 64, 3)),
    "227x227-grey": Case(shape=(227, 227, 1), batch_size=32),
    "96x160": Case(shape=(96, 160, 3), batch_size=50),
    "batch-7": Case(batch_size=7, steps=3),
    "32-64-channels": Case(channels=(32, 64)),
    "mnist-softmax": Case("mnist-softmax", (28, 28, 1), steps=500),
    "mnist-feed": Case("mnist-feed", (28, 28, 1), steps=300),
    "mnist-mlp": Case("mnist-mlp", (28, 28, 1), 200, steps=100),
    "cifar10-tutorial": Case("cifar10-tutorial", (32, 32, 3), 128, steps=10),
}


def prepare(case, source, folder):
    """Pack the source at the case's shape: records for us and the plain port, and arrays for TensorFlow."""
    import torchcorn

    torchcorn.pack(source, folder, size=case.shape[:2], channels=case.shape[2])
    data = torchcorn.TFRecordDataset(folder)
    images, labels = data.gather(np.arange(len(data)))
    np.savez(folder / "arrays.npz", images=images.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())


def torchcorn_steps(case, folder, kernels):
    """The real `train`, held in its `on_metrics` between turns."""
    import torchcorn

    go, done = queue.Queue(), queue.Queue()
    overrides = [*case.overrides, f"train.kernels={kernels}", f"train.log_every={case.steps}"]
    overrides += ["train.steps=1000000", "train.save_every=1000000"]

    def hold(row):
        done.put(None)
        go.get()

    def train():
        try:
            torchcorn.train(case.recipe, folder / "train.tfrecords", folder / kernels, overrides, hold)
        except Exception as error:
            done.put(error)

    def turn():
        go.put(None)
        if error := done.get():
            raise error

    threading.Thread(target=train, daemon=True).start()
    if error := done.get():
        raise error
    return turn


def tensorflow_trainer(case, folder):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Its faster setting, which some CPUs do not get by default.
    from tools.benchmarks import tensorflow_pipelines as peer

    pipeline = dataclasses.replace(peer.PIPELINES[case.recipe], batch_size=case.batch_size)
    if case.is_corn:
        pipeline = dataclasses.replace(pipeline, rate=CORN_RATE, network=partial(peer.corn, channels=case.channels))
    return peer.Trainer(pipeline, **np.load(folder / "arrays.npz"))


def tensorflow_steps(case, folder):
    trainer = tensorflow_trainer(case, folder)
    return lambda: [trainer.step() for _ in range(case.steps)]


def plain_port_steps(case, folder):
    from tools.plain_port import training_losses

    classes = int(np.load(folder / "arrays.npz")["labels"].max()) + 1
    losses = training_losses(folder / "train.tfrecords", classes, case.shape, case.batch_size, CORN_RATE, case.channels)
    return lambda: [next(losses) for _ in range(case.steps)]


@click.command("training", help=f"{__doc__} CASES are any of: {', '.join(CASES)}.")
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASES]...")
@click.option("--data", required=True, type=click.Path(exists=True), help="Real photos, MNIST or CIFAR-10 files.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--tensorflow-only", is_flag=True, help="Leave out the slower peers.")
def command(cases, data, rounds, tensorflow_only):
    for name in cases or ["corn-tutorial"]:
        case = CASES[name]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch)
            prepare(case, data, folder)
            contenders = {
                "torchcorn": partial(torchcorn_steps, case, folder, "auto"),
                "TensorFlow": partial(tensorflow_steps, case, folder),
            }
            if not tensorflow_only and not case.recipe.startswith("mnist"):
                contenders["stock torch"] = partial(torchcorn_steps, case, folder, "stock")
            if not tensorflow_only and name == "corn-tutorial":
                contenders["plain port"] = partial(plain_port_steps, case, folder)
            show(f"{name}, {case.steps} steps a turn", race(contenders, rounds), case.steps, "steps")
