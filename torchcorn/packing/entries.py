"""What every kind of source is turned into."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchcorn.errors import InputError
from torchcorn.spelling import option

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Entry(NamedTuple):
    name: str  # the path below the source, with forward slashes
    image: Path | np.ndarray
    class_name: str
    split: str  # "train", unless the source says otherwise
    sample: str = ""  # where a label file names it
    lot: str = ""  # likewise


@dataclass(frozen=True)
class Source:
    entries: list[Entry]
    classes: list[str]
    shape: tuple[int, int, int] | None = None  # for sets of arrays; photos have no shape of their own
    from_label_file: bool = False
    split_depth: int | None = None  # which folder of each name is its split, if one is
    quantity: str | None = None  # the heading of the label column


def refuse_or_skip(heading: str, problems: Sequence[str], skip_bad: bool) -> None:
    """Name all the problems at once: in an error, or with `skip_bad` in a warning."""
    if not problems:
        return
    listing = "".join(f"\n  {problem}" for problem in problems)
    if not skip_bad:
        raise InputError(
            f"{heading} ({len(problems)}):{listing}\n"
            f"Nothing was written. Fix these, or go on without them: {option('skip_bad')}"
        )
    log.warning("%s (%d, left out):%s", heading, len(problems), listing)
