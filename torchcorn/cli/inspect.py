from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.errors import InputError, some_of
from torchcorn.terminal import printable

if TYPE_CHECKING:
    from torchcorn.records.inspection.summary import Summary

_MAX_LABEL_ROWS = 100
_BAR_WIDTH = 30


@click.command("inspect")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--sheet", type=click.Path(dir_okay=False, path_type=Path), help="Draw a contact sheet to this PNG file.")
@click.option("--image-key", metavar="KEY", help="The feature that holds the image.")
@click.option("--label-key", metavar="KEY", help="The feature that holds the label.")
@click.option("--shape", metavar="H,W,C", help="The shape of raw pixels.")
@click.option("--dtype", metavar="TYPE", help="The type of raw pixels, such as uint8, uint16 or float32.")
@click.option("--channel-order", type=click.Choice(["rgb", "bgr"]), help="Of the stored pixels. OpenCV's is bgr.")
@json_option
def command(
    paths: tuple[str, ...],
    sheet: Path | None,
    image_key: str | None,
    label_key: str | None,
    shape: str | None,
    dtype: str | None,
    channel_order: Literal["rgb", "bgr"] | None,
    as_json: bool,
) -> None:
    """Show what records hold: count, features, shapes and labels.

    A PATH is a record file, a folder, a glob or an address such as s3://bucket/records.
    """
    from torchcorn.records.inspection.summary import summarise
    from torchcorn.records.layouts.options import Options
    from torchcorn.records.sources.locate import find_groups

    if sheet and sheet.suffix.lower() != ".png":  # `--sheet *.tfrecords` must not overwrite records
        raise InputError(f"--sheet takes the name of a .png file, not {sheet}.")
    options = Options(image_key, label_key, _sizes(shape) if shape else None, dtype, channel_order=channel_order)
    results = [summarise(group, options) for group in find_groups(paths)]
    if as_json:
        summaries = [summary for summary, _ in results]
        print_json({"count": sum(summary.count for summary in summaries), "sets": summaries})
    else:
        for position, (summary, _) in enumerate(results):
            click.echo("\n" * bool(position) + printable(summary.source))
            _print_summary(summary)
    if sheet:
        from torchcorn.records.inspection.sheet import write_sheet

        if not (sets := [(summary.source, records) for summary, records in results if records]):
            raise InputError("No images could be read, so no contact sheet was drawn.")
        write_sheet(sets, sheet)
        click.echo(f"Contact sheet: {printable(sheet)}", err=True)


def _sizes(shape: str) -> list[int]:
    try:
        return [int(size) for size in shape.strip("[]()").replace("x", ",").split(",")]
    except ValueError:
        raise InputError(f"--shape takes height, width and channels, such as 128,128,3, not {shape!r}.") from None


def _print_summary(summary: "Summary") -> None:
    from torchcorn.records.layouts.options import shape_text

    def extent(least: int, most: int) -> str:
        return f"{least:,}" if least == most else f"{least:,} to {most:,}"

    files = f"{summary.files:,} file{'s' * (summary.files != 1)}"
    size = f"{summary.bytes:,} bytes" + (f" once inflated from {summary.compression}" if summary.compression else "")
    facts = {"Records": f"{summary.count:,} in {files}, {size}", "Missing": some_of(summary.missing)}
    if summary.image_key is not None:
        several = len(summary.shapes) > 1
        shapes = some_of([shape_text(row.shape) + f" ({row.count:,})" * several for row in summary.shapes], 5)
        assumed = " (shape assumed)" * summary.shape_is_assumed
        facts["Images"] = f"{summary.image_key}: {summary.encoding}, {summary.dtype}, {shapes}{assumed}"
    facts |= {"Labels": summary.label_key or "", "Note": summary.problem or ""}
    for name, fact in facts.items():
        if fact:
            click.echo(f"{name + ':':<9}{printable(fact)}")

    if summary.features:
        click.echo()
        rows = [
            (row.name, row.kind, extent(*row.values), extent(*row.bytes) if row.bytes else "", row.present)
            for row in summary.features
        ]
        print_table(["feature", "type", "values", "bytes", f"in {summary.sampled} sampled"], rows)
    if summary.labels:
        click.echo()
        _print_labels(summary)


def _print_labels(summary: "Summary") -> None:
    most = max(row.count for row in summary.labels)
    named = any(row.name for row in summary.labels)
    rows = [
        (
            "{:.6g} to {:.6g}".format(*row.label) if isinstance(row.label, tuple) else row.label,
            *[row.name or ""] * named,
            f"{row.count:,}",
            "#" * -(-row.count * _BAR_WIDTH // most),
        )
        for row in summary.labels[:_MAX_LABEL_ROWS]
    ]
    print_table(["label", *["name"] * named, "records", ""], rows)
    if len(summary.labels) > len(rows):
        click.echo(f"and {len(summary.labels) - len(rows):,} more labels, which --json lists")
