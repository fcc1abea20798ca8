"""`report`: one offline HTML page for runs and comparisons."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from torchcorn import __version__
from torchcorn.atomic import atomic_path
from torchcorn.data.opening import DataSource
from torchcorn.errors import InputError
from torchcorn.model.user_module import ModuleSource
from torchcorn.reporting.comparison_section import comparison_figure, comparison_tables
from torchcorn.reporting.original_section import original_figure, original_tables
from torchcorn.reporting.pictures import curves, figure_bytes, run_colour
from torchcorn.reporting.run_section import run_section

PathLike = str | os.PathLike[str]


def report(
    runs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    data: DataSource | None = None,
    overrides: Iterable[str] = (),
    module: ModuleSource | None = None,
) -> Path:
    """Write the page for runs, checkpoints and exports, or for `compare`'s output, and return its path.

    It goes to `out`, or to report.html in the first folder. `data` is scored in place of each run's own test split.
    `overrides` are `data.*` keys, as for `evaluate`.
    """
    paths = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not paths:
        raise InputError("Name at least one run to report on.")
    target = Path(out) if out else (paths[0] if paths[0].is_dir() else paths[0].parent) / "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so its name should end in .html, unlike {target}.")
    files = [path / "comparison.json" if (path / "comparison.json").is_file() else path for path in paths]
    overrides = list(overrides)
    sections = [run_section(path, data, overrides, module) for path in files if path.suffix != ".json"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchcorn.reporting", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png_url"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    page = environment.get_template("page.html").render(
        runs=sections,
        comparisons=[_comparison_section(path) for path in files if path.suffix == ".json"],
        curves=curves([section["log"] for section in sections]),
        run_colour=run_colour,
        version=__version__,
    )
    with atomic_path(target) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return target


def _comparison_section(path: Path) -> dict[str, Any]:
    try:
        result = msgspec.json.decode(path.read_bytes())
        is_original = "original" in result
        return {
            "name": str(path),
            "passed": result["passed"],
            "is_original": is_original,
            "tables": (original_tables if is_original else comparison_tables)(result),
            "plot": figure_bytes((original_figure if is_original else comparison_figure)(result)),
        }
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a comparison that this torchcorn's `compare --out` wrote.") from error
