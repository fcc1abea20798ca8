import click

from torchcorn.cli.options import weights_option
from torchcorn.cli.output import json_option, print_json, print_line


@click.command("export", short_help="Write TorchScript, .pt2, ONNX or a TensorFlow 1 checkpoint.")
@click.argument("run")
@click.argument("out")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["torchscript", "pt2", "onnx", "tf1"]),
    help="By default, OUT's suffix decides: .pt, .pt2 or .onnx.",
)
@weights_option
@json_option
def command(run: str, out: str, format_name: str | None, weights: str, as_json: bool) -> None:
    """Write RUN's newest checkpoint to OUT, with normalisation and class names inside.

    The file is reloaded and checked against the model before it gets its name.
    """
    from torchcorn.exporting.export import export

    path = export(run, out, format_name, weights)
    if as_json:
        print_json({"path": path})
    else:
        print_line(f"Wrote and checked {path}")
