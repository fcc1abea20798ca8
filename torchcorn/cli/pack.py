"""`torchcorn pack`."""

import re
from pathlib import Path
from typing import Any

import click
import msgspec

from torchcorn.cli.options import split_classes
from torchcorn.cli.output import json_option, print_json, print_table
from torchcorn.terminal import printable

_MOST_CLASSES_LISTED = 30


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[x×,]\s*(\d{1,9})\s*)?", text.lower())):
        raise click.BadParameter("give one number, or HEIGHTxWIDTH such as 96x128.")
    return int(match[1]), int(match[2] or match[1])


@click.command(
    "pack", short_help="Pack photo folders, MNIST or CIFAR-10 into TFRecords.", context_settings={"show_default": True}
)
@click.argument("source")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--size", callback=_size, metavar="N|HxW", help="Photos default to 128; IDX and CIFAR-10 keep theirs.")
@click.option("--channels", type=click.Choice([1, 3]), help="Grey or RGB. Photos default to RGB.")
@click.option("--fit", type=click.Choice(["stretch", "crop", "pad"]), default="stretch", help="For other proportions.")
@click.option(
    "--filter",
    type=click.Choice(["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]),
    default="bicubic",
    help="The resize filter.",
)
@click.option("--test", default=0.3, help="The share of each class to test on, unless the source has a test split.")
@click.option("--validation", default=0.0, help="The share for a validation split.")
@click.option("--seed", default=0, help="Seeds the split and the order of the records.")
@click.option("--group", metavar="REGEX", help="Keep photos together whose names give the same match, as for '^[^_]+'.")
@click.option(
    "--group-column", metavar="HEADING|N", help="The label file's column of samples or lots to keep together."
)
@click.option("--labels", type=click.Path(path_type=Path), help="A CSV or .xlsx sheet, in place of class folders.")
@click.option("--label-column", metavar="HEADING|N", help="The label file's column to use.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The label file's decimal mark, where unclear.")
@click.option(
    "--classes", callback=split_classes, metavar="A,B,...", help="The class order. Use ; if names hold commas."
)
@click.option("--skip-bad", is_flag=True, help="Go on without unreadable or unlabelled photos, and empty classes.")
@click.option("--encoding", type=click.Choice(["raw", "jpeg", "png"]), default="raw", help="How images are stored.")
@click.option("--shards", default=1, help="Files for each split.")
@click.option("--gzip", is_flag=True, help="Compress the files.")
@click.option("--one-hot", is_flag=True, help="Store each label as a list of zeros with a single one.")
@click.option("--original", is_flag=True, help="Give the original script's records, for its --classes and --filter.")
@json_option
def command(source: str, out: Path, as_json: bool, **options: Any) -> None:
    """Pack SOURCE into train.tfrecords and test.tfrecords in the folder OUT.

    SOURCE is a folder with one folder of photos for each class, a folder of photos with a label file, or a folder of
    MNIST IDX or CIFAR-10 binary files. The names mnist, fashion-mnist and cifar10 download those sets.
    """
    from torchcorn.packing.pack import pack

    manifest = pack(source, out, **options)
    if as_json:
        print_json({"folder": printable(out), **msgspec.structs.asdict(manifest)})
        return
    splits = manifest.splits.values()
    rows: list[list[object]] = [
        [label, name, *(split.class_counts[label] for split in splits)] for label, name in enumerate(manifest.classes)
    ]
    if len(rows) > _MOST_CLASSES_LISTED:
        rows[5:-5] = [["..."] * len(rows[0])]
    print_table(["label", "class", *manifest.splits], [*rows, ["", "total", *(split.count for split in splits)]])
    shape = "x".join(map(str, manifest.shape))
    click.echo(
        f"Packed {sum(split.count for split in splits):,} images ({shape}, {manifest.encoding}) into {printable(out)}"
    )
