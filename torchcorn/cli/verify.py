import click

from torchcorn.cli.output import json_option, print_json
from torchcorn.terminal import printable


@click.command("verify")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@json_option
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Check every checksum and every image, and list all damage.

    A PATH is a record file, a folder, a glob or an address such as s3://bucket/records. Exits with 1 on damage.
    """
    from torchcorn.records.inspection.verify import verify

    result = verify(paths, show_progress=True)
    if as_json:
        print_json(result)
    else:
        for damage in result.damage:
            click.echo(printable(damage))
        verdict = "OK" if result.ok else f"Faults: {len(result.damage):,}"
        click.echo(f"{verdict}. Files: {result.files:,}. Records: {result.records:,}. Images: {result.images:,}.")
    if not result.ok:
        raise click.exceptions.Exit(1)
