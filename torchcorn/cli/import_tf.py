"""`torchcorn import-tf`."""

from pathlib import Path
from typing import Any

import click

from torchcorn.cli.options import set_option, split_classes
from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.errors import some_of
from torchcorn.terminal import printable

_MOST_LISTED = 60


@click.command("import-tf", short_help="Make a run of a TensorFlow or Keras model.")
@click.argument("checkpoint", metavar="MODEL", type=click.Path(path_type=Path))
@click.option("--run", required=True, type=click.Path(path_type=Path), help="The new run's folder.")
@click.option("--data", help="Labelled records or photos, to settle the next five options and check those given.")
@click.option("--pixel-range", type=(float, float), metavar="LOW HIGH", help="Black and white, as fed to the graph.")
@click.option(
    "--normalise", type=click.Choice(["imagenet-means", "imagenet-deviations"]), help="In place of a pixel range."
)
@click.option("--channel-order", type=click.Choice(["rgb", "bgr"]), help="As fed to the graph.")
@click.option(
    "--fit",
    type=click.Choice(["stretch", "crop", "pad", "border", "centre"]),
    help="How images came to the graph's size.",
)
@click.option(
    "--classes", callback=split_classes, metavar="A,B,...", help="Names in output order. Use ; if they hold commas."
)
@click.option(
    "--shape", type=(int, int, int), metavar="H W C", help="The images' shape, where the graph leaves it open."
)
@click.option("--input", metavar="NODE", help="The tensor that takes the image, to start after a pipeline or a Lambda.")
@click.option("--output", metavar="NODE", help="The network's last operation. For several heads, a list with commas.")
@click.option("--recipe", help="The recipe to map onto. Without it, one is recovered from the graph.")
@set_option
@json_option
def command(checkpoint: Path, run: Path, as_json: bool, **options: Any) -> None:
    """Read MODEL's layers, weights and training state into a run. TensorFlow need not be installed.

    MODEL is a Saver checkpoint (its folder, its prefix or any of its files), a frozen graph, a SavedModel or a Keras
    file.
    """
    from torchcorn.importing.evidence import evidence_table
    from torchcorn.importing.import_tf import UNSAID_HEADING, import_tf

    imported = import_tf(checkpoint, run, **options)
    if as_json:
        print_json(imported)
        return
    if len(imported.variables) <= _MOST_LISTED:  # The recipe's `tf_names` have them all.
        print_table(["here", "in TensorFlow"], imported.variables.items())
    parts = ["weights", *["averages"] * imported.averages, *["optimizer state"] * imported.optimizer_slots]
    lines = f"On the data:{evidence_table(imported.evidence)}".split("\n") if imported.evidence else []
    if imported.evidence and imported.classes != tuple(map(str, range(len(imported.classes)))):
        lines.append(f"The outputs are, in order: {some_of(imported.classes, 30)}")
    lines += [
        f"Imported {', '.join(parts)} at step {imported.step:,} from {imported.source}",
        f"Images are {'x'.join(map(str, imported.shape))}. The recipe is {imported.run / 'recipe.toml'}",
        *[f"{UNSAID_HEADING}:"] * bool(imported.unsaid),
        *(f"  - {gap}" for gap in imported.unsaid),
    ]
    click.echo("\n".join(map(printable, lines)))
