"""`torchcorn compare`."""

from pathlib import Path

import click

from torchcorn.cli.options import data_option, set_option
from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.terminal import printable


@click.command("compare", short_help="Run an import or a recipe beside real TensorFlow.")
@click.argument("recipe", metavar="RUN|RECIPE")
@data_option
@set_option
@click.option("--original", metavar="PATH", help="The model that RUN was imported from, if it has moved.")
@click.option("--python", metavar="PROGRAM", help="A Python that has TensorFlow 1.13 or later. By default, this one.")
@click.option("--out", type=click.Path(path_type=Path), help="A folder for comparison.json and comparison.html.")
@json_option
def command(
    recipe: str,
    data: str,
    overrides: tuple[str, ...],
    original: str | None,
    python: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Run the model that RUN was imported from in real TensorFlow, beside the import, on your data.

    It gives each layer's largest difference, the first to part, the share of equal answers and both scores.

    Given a RECIPE, it trains that on both sides from the same new weights, batches and dropout masks, and runs no
    model of yours. The verdict comes from a short float64 run on small batches. A float32 run at the recipe's batch
    size, cut to about a minute, gives accuracy, time and memory. --set train.steps=N and --set train.batch_size=N
    fix both runs.

    Exits with 1 if the two sides differ.
    """
    from torchcorn.comparing.compare import compare
    from torchcorn.reporting.comparison_section import comparison_tables
    from torchcorn.reporting.original_section import original_tables

    result = compare(recipe, data, overrides, original=original, python=python, out=out)
    if as_json:
        print_json(result)
    else:
        tables = original_tables(result)[::-1] if "original" in result else comparison_tables(result)
        for number, (title, header, rows) in enumerate(tables):
            click.echo("\n" * bool(number) + printable(title))
            print_table(header, rows)
    if out is not None:
        plot = "" if "original" in result else ", comparison.png"
        click.echo(f"Wrote comparison.json{plot} and comparison.html in {printable(out)}", err=True)
    if not result["passed"]:
        raise SystemExit(1)
