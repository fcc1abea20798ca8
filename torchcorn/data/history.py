"""What a model has seen. Version 0.1.0 stored only a fingerprint of its training records, so those are looked for."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import open_for, scratch_pack, without_layout
from torchcorn.data.recognition import remember
from torchcorn.data.samples import samples_for
from torchcorn.data.splitting import split_off_validation
from torchcorn.errors import InputError
from torchcorn.recipe.settings import Recipe
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.sources.locate import Source, find_splits, holds_records
from torchcorn.runs.card import RunInfo, TrainingData
from torchcorn.runs.folder import Run, open_checkpoint, run_of
from torchcorn.runs.seen import UNKNOWN, Seen


def with_history(info: RunInfo, run: Run, data: Source | None = None) -> RunInfo:
    """`info` with `seen` filled in. `data` is one more place where its training records may be."""
    return replace(info, seen=_history(info, run, data, frozenset()))


def history_of(recipe: Recipe, data: Source) -> tuple[Seen, ...]:
    """What the run or checkpoint that a new run starts from has seen."""
    earlier = recipe.train.start_from
    return with_history(open_checkpoint(earlier).info, run_of(earlier), data).seen if earlier else ()


def inherited_by(
    info: RunInfo, run: Run, data: Source | None, visited: frozenset[Path] = frozenset()
) -> tuple[Seen, ...]:
    """What the run that this one started from had seen."""
    if info.seen or info.data is None or not (earlier := info.recipe.train.start_from):
        return info.seen[: info.data.inherited] if info.data else ()
    visited |= {run.path.resolve()}
    for path in (Path(earlier), run.path.parent / Path(earlier).name):  # It was named from some other folder.
        with suppress(InputError):
            if run_of(path).path.resolve() not in visited:
                return _history(open_checkpoint(path).info, run_of(path), data, visited)
    return (UNKNOWN,)


def kept_pack(trained_on: TrainingData, packed_folder: Path) -> Path | None:
    """The run's own records. Version 0.1.0 may have packed them again under another name."""
    if trained_on.packed is None:
        return None
    if read_manifest(named := packed_folder / trained_on.packed):
        return named
    packs = (folder for folder in sorted(packed_folder.glob("*")) if read_manifest(folder))
    return next((pack for pack in packs if TFRecordDataset(pack).fingerprint == trained_on.fingerprint), None)


def _history(info: RunInfo, run: Run, data: Source | None, visited: frozenset[Path]) -> tuple[Seen, ...]:
    if info.seen or info.data is None:
        return info.seen
    own: tuple[Seen, ...] = (UNKNOWN,)
    for source in filter(None, (kept_pack(info.data, run.packed_folder), info.data.source, data)):
        with suppress(InputError, OSError):
            if found := tuple(_seen_in(source, info)):
                own = found
                break
    return (*inherited_by(info, run, data, visited), *own)


def _seen_in(source: Source, info: RunInfo) -> Iterator[Seen]:
    """Nothing, unless `source` gives the very records that the model was trained on."""
    assert info.data is not None
    card, settings = info.card, without_layout(info.recipe.data) if info.data.packed else info.recipe.data
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike) and not holds_records(source):
            source = stack.enter_context(scratch_pack(source, settings, card.resize))
        dataset = open_for(card, source, "train", settings)
        if dataset.fingerprint != info.data.fingerprint:
            return
        train, validation = samples_for(card, dataset, settings.group), None
        if "validation" in find_splits(source):
            validation = samples_for(card, open_for(card, source, "validation", settings), settings.group)
        else:
            train, validation = split_off_validation(train, settings)
        has_test = dataset.manifest is not None and "test" in find_splits(source)
        test = samples_for(card, open_for(card, source, "test", settings)) if has_test else None
        yield remember(train, card, test=test)
        if validation:
            yield remember(validation, card, "validation")
