"""Results on stdout, as a table or JSON."""

from collections.abc import Iterable, Sequence

import click
import msgspec

from torchcorn.terminal import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_json(result: object, one_line: bool = False) -> None:
    """Print dicts, lists, dataclasses or Structs. Paths become text, and NaN becomes null."""
    click.echo(msgspec.json.format(msgspec.json.encode(result, enc_hook=str), indent=0 if one_line else 2))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is wrapped or cut, so the lines can be searched."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in lines)
    click.echo("\n".join("  ".join(row).rstrip() for row in padded))
