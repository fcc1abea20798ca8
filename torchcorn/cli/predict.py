from typing import Any

import click

from torchcorn.cli.options import device_option, labels_option, module_option, set_option, weights_option
from torchcorn.cli.output import json_option, print_json, print_line, print_table


@click.command("predict", short_help="Classes or values, for photos or records.")
@click.argument("model")
@click.argument("photos", nargs=-1, required=True, metavar="IMAGE_OR_FOLDER...")
@click.option("--by-sample", is_flag=True, help="One row for each sample, with the mean of its shots.")
@click.option("--out", metavar="FILE", help="Write the answers to a .xlsx or .csv file.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, as UTF-8.")
@click.option("--skip-bad", is_flag=True, help="Go on without the photos that cannot be read.")
@labels_option
@weights_option
@module_option
@set_option
@device_option
@json_option
def command(model: str, photos: tuple[str, ...], as_csv: bool, as_json: bool, **options: Any) -> None:
    """Answer for each photo or record. MODEL is a run folder, a checkpoint, or a .pt, .pt2 or .onnx export.

    --set takes data.group, and the data.* keys that say how records are laid out.
    """
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    from torchcorn.evaluation.answer_files import csv_bytes
    from torchcorn.evaluation.predict import predict

    rows = predict(model, photos, **options)
    if as_json:
        print_json(rows)
    elif as_csv:
        click.echo(csv_bytes(rows), nl=False)
    elif options["out"]:
        flagged = sum(bool(row.get("unfamiliar")) for row in rows)
        print_line(f"Wrote {len(rows):,} answers to {options['out']}" + f"; {flagged:,} are unfamiliar" * bool(flagged))
    else:
        print_predictions(rows)


def print_predictions(rows: list[dict[str, Any]]) -> None:
    from torchcorn.evaluation.answer_files import as_table

    def shown(heading: str, cell: object) -> object:
        return format(cell, ".1%" if heading == "confidence" else ".5g") if isinstance(cell, float) else cell

    headings, *lines = as_table(rows)
    print_table(headings, (list(map(shown, headings, cells)) for cells in lines))
