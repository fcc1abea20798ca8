"""`torchcorn compare`."""

from pathlib import Path

import click

from torchcorn.cli.options import data_option, set_option
from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.terminal import printable


@click.command("compare", short_help="Run the same training on TensorFlow and here, side by side.")
@click.argument("recipe")
@data_option
@set_option
@click.option("--python", metavar="PROGRAM", help="A Python that has TensorFlow 1.13 or later. By default, this one.")
@click.option("--out", type=click.Path(path_type=Path), help="A folder for comparison.json, .png and .html.")
@json_option
def command(
    recipe: str, data: str, overrides: tuple[str, ...], python: str | None, out: Path | None, as_json: bool
) -> None:
    """Train RECIPE on real TensorFlow and here, from the same weights, batches and dropout masks.

    The verdict comes from a short float64 run on small batches. A float32 run at the recipe's batch size, cut to
    about a minute, gives accuracy, time and memory. --set train.steps=N and --set train.batch_size=N fix both runs.
    Exits with 1 if the two sides differ.
    """
    from torchcorn.comparing.compare import compare
    from torchcorn.reporting.comparison_section import comparison_tables

    result = compare(recipe, data, overrides, python=python, out=out)
    if as_json:
        print_json(result)
    else:
        for number, (title, header, rows) in enumerate(comparison_tables(result)):
            click.echo("\n" * bool(number) + printable(title))
            print_table(header, rows)
    if out is not None:
        click.echo(f"Wrote comparison.json, comparison.png and comparison.html in {printable(out)}", err=True)
    if not result["passed"]:
        raise SystemExit(1)
