import csv
import io
import re
from typing import Any

import click

from torchcorn.cli.options import device_option, weights_option
from torchcorn.cli.output import json_option, print_json, print_table

_FORMULA = re.compile(r"(?![-+]?\d+([.,]\d+)?%?\Z)\s*[-+=@]|[\t\r]")


@click.command("predict", short_help="Class names and confidence, or values, for photos.")
@click.argument("model")
@click.argument("photos", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, as UTF-8.")
@click.option("--skip-bad", is_flag=True, help="Go on without the photos that cannot be read.")
@weights_option
@device_option
@json_option
def command(
    model: str, photos: tuple[str, ...], as_csv: bool, skip_bad: bool, weights: str, device: str, as_json: bool
) -> None:
    """Answer for each photo. MODEL is a run folder, a checkpoint, or a .pt, .pt2 or .onnx export."""
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    from torchcorn.evaluation.predict import predict

    rows = predict(model, photos, weights, device, skip_bad)
    if as_json:
        print_json(rows)
    elif as_csv:
        _print_csv(rows)
    else:
        print_predictions(rows)


def print_predictions(rows: list[dict[str, Any]]) -> None:
    formats = {"confidence": ".1%", "value": ".5g"}
    print_table(list(rows[0]), ([format(cell, formats.get(key, "")) for key, cell in row.items()] for row in rows))


def _print_csv(rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(_cell, row.values()) for row in rows)])
    # Excel reads anything but ASCII in the local code page, unless a byte-order mark says UTF-8.
    click.echo(text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", "replace"), nl=False)


def _cell(value: str | float) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if _FORMULA.match(value) else value
