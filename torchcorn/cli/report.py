import click

from torchcorn.cli.options import labels_option, module_option, set_option
from torchcorn.cli.output import json_option, print_json, print_line


@click.command("report", short_help="One self-contained HTML page.")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--out", metavar="PAGE.html", help="Default: report.html in the first run.")
@click.option("--data", metavar="DATA", help="Score this instead of each run's own test split.")
@labels_option
@module_option
@set_option
@json_option
def command(
    runs: tuple[str, ...],
    out: str | None,
    data: str | None,
    module: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write one offline page: what each RUN measures and how well, its worst mistakes, its curves and recipe.

    A RUN may also be the folder that `compare --out` wrote. --set takes data.* keys, as for `evaluate`.
    """
    from torchcorn.reporting.page import report

    path = report(runs, out, data, overrides, module)
    if as_json:
        print_json({"path": path})
    else:
        print_line(f"Wrote {path}")
