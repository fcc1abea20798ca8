"""`torchcorn import-tf`."""

from pathlib import Path
from typing import Any

import click

from torchcorn.cli.options import set_option, split_classes
from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.terminal import printable


@click.command("import-tf", short_help="Make a run of a TensorFlow 1 checkpoint.")
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.option("--run", required=True, type=click.Path(path_type=Path), help="The new run's folder.")
@click.option("--recipe", help="The recipe to map onto. Without it, one is recovered from the .meta graph.")
@click.option("--pixel-range", type=(float, float), metavar="LOW HIGH", help="Black and white, as fed to the graph.")
@click.option(
    "--classes", callback=split_classes, metavar="A,B,...", help="Names in label order. Use ; if they hold commas."
)
@click.option(
    "--shape", type=(int, int, int), metavar="H W C", help="The images' shape, where the graph leaves it open."
)
@click.option("--output", metavar="NODE", help="The last operation of the network to take, where several were trained.")
@set_option
@json_option
def command(checkpoint: Path, run: Path, as_json: bool, **options: Any) -> None:
    """Read CHECKPOINT's weights, averages, optimizer and step into a run. TensorFlow need not be installed.

    CHECKPOINT is a folder, a prefix such as model-150, or its .index, .data or .meta file.
    """
    from torchcorn.importing.import_tf import UNSAID_HEADING, import_tf

    imported = import_tf(checkpoint, run, **options)
    if as_json:
        print_json(imported)
        return
    print_table(["here", "in TensorFlow"], imported.variables.items())
    parts = ["weights", *["averages"] * imported.averages, *["optimizer state"] * imported.optimizer_slots]
    lines = [
        f"Imported {', '.join(parts)} at step {imported.step:,} from {imported.source}",
        f"Images are {'x'.join(map(str, imported.shape))}. The recipe is {imported.run / 'recipe.toml'}",
        *[f"{UNSAID_HEADING}:"] * bool(imported.unsaid),
        *(f"  - {gap}" for gap in imported.unsaid),
    ]
    click.echo("\n".join(map(printable, lines)))
