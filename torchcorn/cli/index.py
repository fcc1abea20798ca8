from pathlib import Path

import click

from torchcorn.cli.output import json_option, print_json, print_table


@click.command("index")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write here, not beside the records.")
@json_option
def command(paths: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Write the .index files that the tfrecord package and DALI need.

    Every checksum is checked first. torchcorn itself needs no index.
    """
    from torchcorn.records.format.index import checked_indexes, write_indexes

    indexes = checked_indexes(paths, out)
    write_indexes(indexes)
    if as_json:
        print_json(indexes)
    else:
        print_table(["index", "records"], [(index.index, f"{index.count:,}") for index in indexes])
