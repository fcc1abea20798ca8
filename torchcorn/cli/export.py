import click

from torchcorn.cli.options import module_option, weights_option
from torchcorn.cli.output import json_option, print_json, print_line


@click.command("export", short_help="Write TorchScript, .pt2, ONNX, source or a TensorFlow 1 checkpoint.")
@click.argument("run")
@click.argument("out")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["torchscript", "pt2", "onnx", "onnx-fixed", "source", "tf1"]),
    help="By default, OUT's suffix decides: .pt, .pt2, .onnx or .py. onnx-fixed does not resize, and suits OpenCV 4.",
)
@weights_option
@module_option
@json_option
def command(run: str, out: str, format_name: str | None, weights: str, module: str | None, as_json: bool) -> None:
    """Write RUN's model to OUT, with resizing, normalisation and class names inside.

    The file is reloaded and checked against the model before it gets its name.
    """
    from torchcorn.exporting.export import export

    path = export(run, out, format_name, weights, module)
    if as_json:
        print_json({"path": path})
    else:
        print_line(f"Wrote and checked {path}")
