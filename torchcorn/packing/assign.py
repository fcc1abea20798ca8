"""Decides which split each image goes to, and says what would make the test score mislead."""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.packing.entries import SPLITS, Entry, Source
from torchcorn.packing.split import classes_are_thin, hold_out, merge_groups
from torchcorn.records.layouts.class_names import all_numbers
from torchcorn.records.layouts.manifest import Shares
from torchcorn.spelling import option

log = logging.getLogger(__name__)


def assign_splits(
    source: Source,
    digests: Sequence[bytes],
    lots: Sequence[str] | None,
    shares: Shares,
    earlier: Sequence[str],
    test_above: int,
) -> dict[str, np.ndarray]:
    """The entry numbers of each split. A source's own splits are kept; those that it lacks are cut from `train`.

    `earlier` is the split in which each entry has been before, or "". It stays there, and its lot with it.
    """
    entries = source.entries
    splits = np.array([entry.split for entry in entries], object)
    if "validation" in splits and "test" not in splits:
        log.info("The source has no test split, so its validation split is packed as the test split.")
        splits[splits == "validation"] = "test"
    groups = merge_groups(digests, lots or digests)
    if source.shape is None:
        _warn_of_shared(entries, digests, [entry.class_name for entry in entries], "The same photo is in two classes")
        problem = "The source has one photo or sample in two splits. Scores leave out what was trained on"
        _warn_of_shared(entries, groups.tolist(), splits.tolist(), problem)
        _check_classes_are_trained(source, splits)

    numbers = {name: number for number, name in enumerate(source.classes)}
    labels = np.array([numbers[entry.class_name] for entry in entries])
    before = np.array(earlier, object)
    available = np.count_nonzero(splits == "train")
    test = shares.test if len(np.unique(groups)) > test_above else 0
    for name, fraction in (("test", test), ("validation", shares.validation)):
        rows = np.flatnonzero(splits == "train")
        if fraction == 0 or name in splits or not len(rows):
            continue
        share = min(fraction * available / len(rows), 0.99)
        on_a_scale = all_numbers(source.classes) and classes_are_thin(labels[rows], share, groups[rows])
        kept = np.isin(before[rows], SPLITS[: SPLITS.index(name)])
        held = hold_out(
            labels[rows], share, shares.seed, groups[rows], on_a_scale=on_a_scale, held=before[rows] == name, kept=kept
        )
        if name == "test" and not on_a_scale:
            untested = set(labels[rows].tolist()) - set(labels[rows[held | kept]].tolist())
            _check_classes_are_tested(source, untested, bool(lots))
        elif name == "test":
            log.info("Most values have few photos or samples, so the split is spread over them. That suits regression.")
        if not (held.any() or kept.any()):
            raise InputError(
                f"There are too few {'samples' if lots else 'photos'} for a {name} split. Pass {option(name, 0)}."
            )
        splits[rows[held]] = name
    return {name: np.flatnonzero(splits == name) for name in SPLITS if name in splits}


def original_splits(source: Source, root: Path, test: float) -> dict[str, np.ndarray]:
    """As the original script does it: class after class, the first files in the system's own listing order train."""
    members: dict[str, list[int]] = defaultdict(list)
    for number, entry in enumerate(source.entries):
        if not isinstance(entry.image, Path) or source.from_label_file or entry.image.parent.parent != root:
            raise InputError("--original needs what the original script reads: class folders with photos right inside.")
        members[entry.class_name].append(number)
    splits: dict[str, list[int]] = {"train": [], "test": []}
    for name in filter(members.__contains__, source.classes):
        paths = {number: Path(str(source.entries[number].image)) for number in members[name]}
        listing = os.listdir(paths[members[name][0]].parent)  # noqa: PTH208 - this very call sets the order
        places = {file: place for place, file in enumerate(listing)}
        ordered = sorted(members[name], key=lambda number: places.get(paths[number].name, 0))
        cut = int(len(ordered) * (1 - test))
        if cut == 0:
            raise InputError(f"Class {name} has too few photos to leave one for training.")
        splits["train"] += ordered[:cut]
        splits["test"] += ordered[cut:]
    return {name: np.array(numbers) for name, numbers in splits.items() if numbers}


def _warn_of_shared(entries: Sequence[Entry], keys: Sequence[Hashable], sides: Sequence[str], problem: str) -> None:
    firsts: dict[Hashable, int] = {}
    pairs = []
    for number, key in enumerate(keys):
        first = firsts.setdefault(key, number)
        if sides[first] != sides[number]:
            pairs.append(f"{entries[first].name} and {entries[number].name}")
    if pairs:
        log.warning("%s: %s.", problem, some_of(pairs, 3))


def _check_classes_are_trained(source: Source, splits: np.ndarray) -> None:
    trained = {entry.class_name for entry, split in zip(source.entries, splits, strict=True) if split == "train"}
    untrained = sorted({entry.class_name for entry in source.entries} - trained)
    if not trained or not untrained:
        return
    if not all_numbers(source.classes):
        raise InputError(f"Classes with no photos for training: {some_of(untrained, 20)}. Check their spelling.")
    if not source.from_label_file:
        log.warning("Classes with no photos for training: %s.", some_of(untrained, 20))


def _check_classes_are_tested(source: Source, untested: set[int], grouped: bool) -> None:
    if not untested:
        return
    names = some_of([source.classes[label] for label in sorted(untested)], 20)
    problem = (
        f"Classes that cannot be split, having only one {'photo or group' if grouped else 'distinct photo'}: {names}."
    )
    if source.from_label_file and all_numbers(source.classes):  # rare values are usual among measurements
        log.warning("%s They go to training.", problem)
    else:
        raise InputError(f"{problem} Add photos, remove the class, or pass {option('test', 0)}.")
