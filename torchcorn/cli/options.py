"""Options that several commands share."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

data_option = click.option(
    "--data", required=True, metavar="DATA", help="A photo folder, a folder of records, a record file, a glob or a URL."
)
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a recipe key. May be repeated."
)
device_option = click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or mps.")
module_option = click.option(
    "--module",
    metavar="PACKAGE.FILE:FACTORY",
    help="Your own nn.Module in place of the recipe's layers, built by FACTORY(outputs, shape).",
)
weights_option = click.option(
    "--weights",
    type=click.Choice(["ema", "raw"]),
    default="ema",
    show_default=True,
    help="The averaged weights, where the recipe keeps them, or the weights as trained.",
)


def labels_option(command: Callable[..., None]) -> Callable[..., None]:
    """--labels, which the command gets as one more of its overrides."""

    @click.option("--labels", metavar="FILE", help="The sheet with each photo's label or sample, as data.labels.")
    @wraps(command)
    def with_labels(labels: str | None, overrides: tuple[str, ...], **options: Any) -> None:
        own = [f"data.labels={json.dumps(labels, ensure_ascii=False)}"] if labels else []
        command(overrides=(*overrides, *own), **options)

    return with_labels


def split_classes(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [name.strip() for name in text.split(";" if ";" in text else ",") if name.strip()]
