"""Train a recipe with several seeds, and print each test score and CPU time, for docs/recipes.md."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import torchcorn
from torchcorn.recipe.files import load_recipe

sys.path.insert(0, str(Path(__file__).parents[1]))


def our_score(recipe, data, overrides, folder):
    test = torchcorn.train(recipe, data, folder, overrides)["test"]
    return test["accuracy"] if "accuracy" in test else test["mae"]


def tensorflow_score(recipe, data, overrides, folder):
    from tools.benchmarks import tensorflow_pipelines as peer

    settings = load_recipe(recipe, overrides)
    torchcorn.pack(data, folder)
    splits = {}
    for split in ("train", "test"):
        records = torchcorn.TFRecordDataset(folder, split=split)
        images, labels = records.gather(np.arange(len(records)))
        splits[split] = images.permute(0, 2, 3, 1).numpy(), labels.numpy()
    with peer.tf.Graph().as_default():
        trainer = peer.Trainer(peer.PIPELINES[recipe], *splits["train"], seed=settings.train.seed)
        for _ in range(settings.last_step):
            trainer.step()
        return trainer.final_accuracy(*splits["test"])


@click.command(help=__doc__)
@click.argument("recipe")
@click.option("--data", required=True, type=click.Path(exists=True))
@click.option("--seeds", default=1, show_default=True, help="How many seeds, counting from 0.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE")
@click.option("--tensorflow", is_flag=True, help="Train the tutorial's TensorFlow original instead, for as many steps.")
def main(recipe, data, seeds, overrides, tensorflow):
    scores, train = [], tensorflow_score if tensorflow else our_score
    for seed in range(seeds):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            start = time.process_time()
            scores.append(train(recipe, data, [*overrides, f"train.seed={seed}"], Path(scratch)))
            click.echo(f"{recipe}, seed {seed}: {scores[-1]:.4f} in {time.process_time() - start:,.0f} s")
    click.echo(f"mean {statistics.mean(scores):.4f}")


if __name__ == "__main__":
    main()
