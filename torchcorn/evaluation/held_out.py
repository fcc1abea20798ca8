"""Which images of the given data are scored, and what that score is called."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from torchcorn.data.history import kept_pack, with_history
from torchcorn.data.opening import (
    LAYOUT_KEYS,
    DataSource,
    data_keys,
    open_for,
    packed_name,
    refuse_keys_of_other_data,
    refuse_other_size,
    scratch_pack,
    without_layout,
)
from torchcorn.data.recognition import announce_left_out, recognise
from torchcorn.data.samples import Samples, samples_for
from torchcorn.errors import InputError
from torchcorn.packing.label_files.label_search import label_candidates
from torchcorn.packing.split import group_keys
from torchcorn.recipe.files import load_recipe
from torchcorn.recipe.settings import Data
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.layouts.options import NoLabels
from torchcorn.records.sources.locate import find_splits, holds_records
from torchcorn.runs.card import RunInfo
from torchcorn.runs.folder import Run
from torchcorn.runs.seen import UNKNOWN

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chosen:
    samples: Samples
    scored: str  # "held-out", or else a key of `scores.CAVEATS`.
    is_all_training_data: bool = False


@contextmanager
def open_test_set(
    data: DataSource, info: RunInfo, run: Run, overrides: Iterable[str] = (), include_training: bool = False
) -> Iterator[Chosen]:
    """The test split of `data`, or all of it where it has none, less whatever the model has seen."""
    overrides = list(overrides)
    settings = later_settings(info, data, overrides)
    refuse_keys_of_other_data(overrides, data)
    with ExitStack() as stack:
        source = data
        if not holds_records(data):
            settings, own = (
                without_layout(settings),
                None if include_training else _own_pack(data, info, run, overrides),
            )
            # The group is applied afterwards, as these photos may be named in another way.
            whole = replace(settings, test=0.0, group=settings.group if "group" in data_keys(overrides) else None)
            source = own or stack.enter_context(scratch_pack(data, whole, info.card.resize))
        samples = _last_split(source, info, settings, "group" in data_keys(overrides))
        yield _choose(samples, with_history(info, run, data), include_training)


def refuse_model_keys(overrides: list[str]) -> None:
    if others := [override for override in overrides if not override.strip().startswith("data.")]:
        raise InputError(f"Only data.* keys can be set for a trained model, not {others[0]}.")


def later_settings(info: RunInfo, data: DataSource, overrides: list[str]) -> Data:
    """The recipe's [data] for other data than it was written for, with the user's overrides."""
    refuse_model_keys(overrides)
    recipe, layout, folder = info.recipe, info.card.layout, Path(data)
    cleared = [*LAYOUT_KEYS] if layout and layout.form else []  # The layout holds them, and yields to what is stated.
    is_packed = read_manifest(folder.parent if folder.is_file() else folder) is not None
    if info.data and (info.data.packed or (is_packed and layout and layout.form != "packed")):
        cleared += [*LAYOUT_KEYS, "classes"]
    if info.data and info.data.source and folder.resolve() == Path(info.data.source).resolve():
        recipe = replace(recipe, data=replace(recipe.data, labels=info.data.label_file or recipe.data.labels))
    else:
        # The training photos' label file would label any photo of the same name, such as IMG_0001.jpg, and another
        # file may order its columns otherwise. A heading and a decimal mark still apply, if there is a file for them.
        has_sheet = "labels" in data_keys(overrides) or (folder.is_dir() and label_candidates(folder))
        columns = ("label_column", "group_column")
        cleared += ["labels", *(key for key in columns if not has_sheet or str(getattr(recipe.data, key)).isdigit())]
        cleared += [] if has_sheet else ["decimal"]
    settings = load_recipe(replace(recipe, data=without_layout(recipe.data, cleared)), overrides).data
    refuse_other_size(settings, data_keys(overrides), info.card.resize)
    return settings


def _own_pack(data: DataSource, info: RunInfo, run: Run, overrides: list[str]) -> Path | None:
    """The run's records, where these are its photos, untouched."""
    if overrides or not (info.data and info.data.stamp):
        return None
    try:
        is_untouched = packed_name(data, info.recipe.data, info.card.resize) == info.data.stamp
    except InputError:  # Its label file is gone.
        return None
    return kept_pack(info.data, run.packed_folder) if is_untouched else None


def _last_split(source: DataSource, info: RunInfo, settings: Data, insists_on_group: bool) -> Samples:
    split, *spares = (name for name in ("test", "validation", "train") if name in find_splits(source))
    try:
        dataset = open_for(info.card, source, split, settings)
    except NoLabels as error:
        if "validation" not in spares:
            raise InputError(
                f"{error} Without labels there is no score; `predict` answers for such records."
            ) from error
        dataset = open_for(info.card, source, split := "validation", settings)
    if split == "validation":
        logger.info("The data has no labelled test split, so its validation split is scored.")
    group = settings.group
    if group and not insists_on_group:
        try:
            group_keys(dataset.names or [""], group)
        except InputError:
            logger.info("The recipe's data.group does not fit the names in this data, so it is not used.")
            group = None
    return samples_for(info.card, dataset, group if dataset.names or insists_on_group else None)


def _choose(samples: Samples, info: RunInfo, include_training: bool) -> Chosen:
    if UNKNOWN in info.seen:
        manifest = samples.dataset.manifest
        count = sum(split.count for split in manifest.splits.values()) if manifest else len(samples)
        if include_training or (info.data and count < info.data.count):  # Too few to be its data, grown or resplit.
            return Chosen(samples, "unchecked")
        raise InputError(
            "This model, or the one that it started from, was trained by version 0.1.0, and the records that it was "
            "trained on are gone or changed, so it cannot tell which of these images it has seen. If it is an export, "
            "export its run again. Or pass --include-training, which scores them all and says so."
        )
    known = recognise(info.seen, samples, info.card)
    if not known.lots.any():
        return Chosen(samples, "held-out")
    if not (known.lots.all() or include_training):
        announce_left_out(known, "the score")
        return Chosen(samples.subset(~known.lots), "held-out")
    if not (known.images.any() or include_training):
        raise InputError(
            "All of these photos show samples that the model was trained on, going by their names and labels. Give "
            "photos of others. If they only share the names, pass --set 'data.group=.+'."
        )
    trainings = [seen for seen in info.seen if seen.role == "training"]
    was_trained_on = len(trainings) == len(info.seen) or recognise(trainings, samples, info.card).lots.any()
    is_all = info.data is not None and int(known.images.sum()) >= info.data.count and not include_training
    return Chosen(samples, "training" if was_trained_on else "validation", is_all)
