"""Results on stdout, as a table or JSON."""

import json
import math
from collections.abc import Iterable, Sequence

import click
import msgspec

from torchcorn.terminal import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_json(result: object, one_line: bool = False) -> None:
    """Print dicts, lists, dataclasses or Structs. Paths become text, and NaN becomes null."""
    plain = _without_nan(msgspec.to_builtins(result, enc_hook=str, str_keys=True))
    text = json.dumps(plain, indent=None if one_line else 2, ensure_ascii=False)
    click.echo(text.encode("utf-8", "backslashreplace"))  # A file name's stray bytes become JSON's own escapes.


def _without_nan(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_without_nan, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is wrapped or cut, so the lines can be searched."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in lines)
    click.echo("\n".join("  ".join(row).rstrip() for row in padded))
