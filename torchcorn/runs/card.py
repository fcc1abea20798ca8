"""What is stored beside the weights: how to feed and read the model, and how it was trained.

Version 1 lacks `layout`, `seen` and `assessment`, and reads as their defaults.
"""

import json

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchcorn.recipe.settings import Recipe, Task
from torchcorn.recipe.shapes import Placed, place_layers
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.photos import Resize
from torchcorn.runs.seen import Seen


class ModelCard(Struct, frozen=True, kw_only=True):
    """All that a user of the model needs. Every checkpoint and export carries one."""

    task: Task = "classification"
    classes: tuple[str, ...] = ()  # Empty for regression.
    named: bool = True  # False where the labels were bare numbers: classes, which `classes` spells out, or values.
    shape: tuple[int, int, int]  # Height, width, channels.
    resize: Resize  # How a photo is brought to that shape.
    layout: Layout | None = None  # How records become pixels. None in version 1.
    value_mean: float = 0.0  # A regression network gives (value - mean) / std.
    value_std: float = 1.0
    value_count: int = 1  # An imported network may give several values for each image.

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "classification" else self.value_count

    @property
    def record_layout(self) -> Layout:
        return self.layout or Layout(shape=self.shape, as_stored=True)


class TrainingData(Struct, frozen=True, kw_only=True):
    source: str  # Empty in an export.
    count: int
    fingerprint: str
    has_test_split: bool
    label_file: str | None = None  # `data.labels`, as an absolute path.
    packed: str | None = None  # The folder under packed/ that holds the records, where the run packed them.
    stamp: str | None = None  # Of the photos when they last agreed with that folder. It spares decoding them again.
    samples: int = 0  # How many independent samples the `count` images show; 0 in version 1.
    samples_from: str | None = None  # What told them apart. None where each image was taken as its own.
    quantity: str | None = None  # The heading of the label file's column.
    folds: int = 0
    inherited: int = 0  # How many entries of `RunInfo.seen` come from the run that this one started from.


class Familiar(Struct, frozen=True, kw_only=True):
    """What the training images look like. `evaluation/familiarity.py` explains the measures."""

    least_contrast: float
    least_light: tuple[float, ...]
    most_light: tuple[float, ...]
    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    radius: float
    values: tuple[float, float] | None = None  # The lowest and highest target of a regression.


class Margins(Struct, frozen=True, kw_only=True):
    """What held 90% of the held-out errors: of single photos, and of samples averaged over about `shots` photos."""

    photo: float
    sample: float
    shots: float


class Assessment(Struct, frozen=True, kw_only=True):
    """What is measured once training has ended."""

    familiar: Familiar
    margins: Margins | None = None
    out_of_fold: bytes = b""  # Rows of `evaluation.verdicts.VERDICT`.
    stretch: float = 1.0  # Of `train.correct_slope`.


class RunInfo(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    card: ModelCard
    data: TrainingData | None = None  # None for an imported checkpoint, until it is trained here.
    versions: dict[str, str] = {}
    seen: tuple[Seen, ...] = ()  # By this run and, before that, by those that it started from.
    assessment: Assessment | None = None

    @property
    def value_scale(self) -> float:
        """An answer is the card's `value_mean`, plus this times the network's output."""
        return self.card.value_std * (self.assessment.stretch if self.assessment else 1)

    @property
    def plan(self) -> tuple[Placed, ...]:
        return place_layers(self.recipe, self.card.shape, self.card.outputs)


def info_to_parts(info: RunInfo) -> tuple[str, bytes]:
    """JSON, and MessagePack for what grows with the data."""
    # Unlike msgspec, the standard library can write a path that is not UTF-8.
    text = json.dumps(msgspec.to_builtins(replace(info, seen=(), assessment=None)))
    return text, msgspec.msgpack.encode((info.seen, info.assessment))


def info_from_parts(text: str, blob: bytes = b"") -> RunInfo:
    info = msgspec.convert(json.loads(text), RunInfo)
    if not blob:
        return info
    seen, assessment = msgspec.msgpack.decode(blob, type=tuple[tuple[Seen, ...], Assessment | None])
    return replace(info, seen=seen, assessment=assessment)


def without_private(info: RunInfo) -> RunInfo:
    """Without the paths of the machine that trained it, for an export."""
    recipe = info.recipe
    recipe = replace(recipe, data=replace(recipe.data, labels=None), train=replace(recipe.train, start_from=None))
    return replace(info, recipe=recipe, data=info.data and replace(info.data, source="", label_file=None))
