"""The records that a run trains on: the user's own, or those that it packs from photos and then keeps."""

import glob
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.history import kept_pack
from torchcorn.data.opening import open_for, open_records, pack_photos, packed_name, scratch_pack, without_layout
from torchcorn.data.recognition import earlier_split
from torchcorn.data.samples import Samples, samples_for
from torchcorn.data.splitting import FEW_SAMPLES
from torchcorn.errors import InputError, some_of
from torchcorn.packing.pack import same_photos
from torchcorn.recipe.settings import Data, Recipe
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.options import NoLabels
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import Source, find_splits, holds_records
from torchcorn.records.sources.naming import split_named
from torchcorn.runs.card import ModelCard, TrainingData
from torchcorn.runs.folder import Run
from torchcorn.runs.seen import Seen

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecords:
    data: Source  # As the user named it.
    settings: Data
    packed: Path | None = None  # Where `data` holds photos, the folder of their records...
    stamp: str | None = None  # ...and their stamp.

    @property
    def source(self) -> Source:
        return self.packed or self.data

    @property
    def address(self) -> str:
        """For messages and reports. A list has no one address, so this only describes it."""
        if not isinstance(self.data, str | os.PathLike):
            return some_of(self.data, 2)
        return str(self.data if "://" in str(self.data) else Path(self.data).absolute())

    def open_training(self, resize: Resize, layout: Layout | None) -> TFRecordDataset:
        splits = find_splits(self.source)
        if "train" not in splits:
            raise InputError(
                f"{self.address} has no training split, only: {', '.join(splits)}. Name a record file to train on it."
            )
        if not isinstance(self.data, str | os.PathLike) or glob.has_magic(str(self.data)):
            self._refuse_mixed_splits(splits["train"])
        return open_records(self.source, "train", self.settings, resize, layout)

    def held_out(self, card: ModelCard, split: str) -> Samples | None:
        if split not in find_splits(self.source):
            return None
        try:
            return self.samples(card, open_for(card, self.source, split, self.settings), split)
        except NoLabels:
            logger.info("The %s split has no labels, so it is not scored. `predict` answers for it.", split)
            return None

    def samples(self, card: ModelCard, dataset: TFRecordDataset, split: str) -> Samples:
        samples = samples_for(card, dataset, self.settings.group)
        if samples.dataset.shape != card.shape:
            raise InputError(
                f"The {split} images in {self.address} have shape {dataset.shape}, and the model {card.shape}."
            )
        return samples

    def _refuse_mixed_splits(self, files: list[Path]) -> None:
        """A list, or a glob such as *.tfrecords, is read as one set, which would train on the test records."""
        splits = {path.name: split_named([path.name]) for path in files}
        held_out = [name for name, split in splits.items() if split not in ("train", None)]
        if held_out and "train" in splits.values():
            raise InputError(
                f"{self.address} matches training records and also {some_of(held_out)}. Give their folder instead."
            )


def find_records(
    recipe: Recipe,
    data: Source,
    folder: Path,
    resize: Resize,
    before: TrainingData | None,
    inherited: Sequence[Seen],
    may_fold: bool,
) -> RunRecords:
    """Photos are packed under `folder`. A run that resumes keeps the records that it began with."""
    settings = recipe.data
    if holds_records(data):
        return RunRecords(data, settings)
    assert isinstance(data, str | os.PathLike), "a list of photos has been refused"
    stamp = packed_name(data, settings, resize)
    if before and (packed := kept_pack(before, folder)):
        if stamp != before.stamp:
            with scratch_pack(data, replace(settings, test=0.0), resize) as now:
                if not same_photos(packed, now):
                    raise other_data(Run(folder.parent), before, "photos or labels have been added, removed or changed")
    else:
        packing = replace(settings, test=0.0) if recipe.train.folds and not settings.test else settings
        test_above = FEW_SAMPLES if may_fold and not settings.test else 0
        packed = folder / packed_name(data, packing, resize, [test_above, inherited])
        earlier = earlier_split(inherited) if inherited else None
        pack_photos(data, packed, packing, resize, test_above=test_above, earlier_split=earlier)
    return RunRecords(data, without_layout(settings), packed, stamp)


def other_data(run: Run, before: TrainingData, difference: str) -> InputError:
    return run.started_with(f"other data ({before.source}): {difference}")
