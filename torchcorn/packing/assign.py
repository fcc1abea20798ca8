"""Decides which split each sample goes to, and says what would make the test score mislead."""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import all_numbers
from torchcorn.packing.entries import SPLITS, Sample, Source
from torchcorn.packing.split import classes_are_thin, group_keys, hold_out, merge_groups
from torchcorn.spelling import option

log = logging.getLogger(__name__)


def assign_splits(
    source: Source, digests: Sequence[bytes], test: float, validation: float, seed: int, group: str | None
) -> dict[str, np.ndarray]:
    """The sample numbers of each split. A source's own splits are kept; those that it lacks are cut from `train`."""
    samples = source.samples
    splits = np.array([sample.split for sample in samples], object)
    if "validation" in splits and "test" not in splits:
        log.info("The source has no test split, so its validation split is packed as the test split.")
        splits[splits == "validation"] = "test"
    keys = group_keys([sample.name for sample in samples], group) if group is not None else None
    if source.shape is None:
        _warn_of_shared(samples, digests, [sample.class_name for sample in samples], "The same photo is in two classes")
        _warn_of_shared(samples, digests, splits.tolist(), "The source has the same photo in two splits")
        if keys:
            _warn_of_shared(samples, keys, splits.tolist(), "The source has shots of one group in two splits")
        _check_classes_are_trained(source, splits)

    numbers = {name: number for number, name in enumerate(source.classes)}
    labels = np.array([numbers[sample.class_name] for sample in samples])
    available = np.count_nonzero(splits == "train")
    for name, fraction in (("test", test), ("validation", validation)):
        rows = np.flatnonzero(splits == "train")
        if fraction == 0 or name in splits or not len(rows):
            continue
        groups = merge_groups(digests, keys or digests)[rows]
        share = min(fraction * available / len(rows), 0.99)
        on_a_scale = all_numbers(source.classes) and classes_are_thin(labels[rows], share, groups)
        held = hold_out(labels[rows], share, seed, groups, on_a_scale=on_a_scale)
        if name == "test" and not on_a_scale:
            _check_classes_are_tested(source, set(labels[rows].tolist()) - set(labels[rows[held]].tolist()), group)
        elif name == "test":
            log.info("Most values have few photos or groups, so the split is spread over them. That suits regression.")
        if not held.any():
            raise InputError(
                f"There are too few photos{' or groups' * bool(keys)} for a {name} split. Pass {option(name, 0)}."
            )
        splits[rows[held]] = name
    return {name: np.flatnonzero(splits == name) for name in SPLITS if name in splits}


def original_splits(source: Source, root: Path, test: float) -> dict[str, np.ndarray]:
    """As the original script does it: class after class, the first files in the system's own listing order train."""
    members: dict[str, list[int]] = defaultdict(list)
    for number, sample in enumerate(source.samples):
        if not isinstance(sample.image, Path) or source.from_label_file or sample.image.parent.parent != root:
            raise InputError("--original needs what the original script reads: class folders with photos right inside.")
        members[sample.class_name].append(number)
    splits: dict[str, list[int]] = {"train": [], "test": []}
    for name in filter(members.__contains__, source.classes):
        paths = {number: Path(str(source.samples[number].image)) for number in members[name]}
        listing = os.listdir(paths[members[name][0]].parent)  # noqa: PTH208 - this very call sets the order
        places = {file: place for place, file in enumerate(listing)}
        ordered = sorted(members[name], key=lambda number: places.get(paths[number].name, 0))
        cut = int(len(ordered) * (1 - test))
        if cut == 0:
            raise InputError(f"Class {name} has too few photos to leave one for training.")
        splits["train"] += ordered[:cut]
        splits["test"] += ordered[cut:]
    return {name: np.array(numbers) for name, numbers in splits.items() if numbers}


def _warn_of_shared(samples: Sequence[Sample], keys: Sequence[Hashable], sides: Sequence[str], problem: str) -> None:
    firsts: dict[Hashable, int] = {}
    pairs = []
    for number, key in enumerate(keys):
        first = firsts.setdefault(key, number)
        if sides[first] != sides[number]:
            pairs.append(f"{samples[first].name} and {samples[number].name}")
    if pairs:
        log.warning("%s: %s.", problem, some_of(pairs, 3))


def _check_classes_are_trained(source: Source, splits: np.ndarray) -> None:
    trained = {sample.class_name for sample, split in zip(source.samples, splits, strict=True) if split == "train"}
    untrained = sorted({sample.class_name for sample in source.samples} - trained)
    if not trained or not untrained:
        return
    if not all_numbers(source.classes):
        raise InputError(f"Classes with no photos for training: {some_of(untrained, 20)}. Check their spelling.")
    if not source.from_label_file:
        log.warning("Classes with no photos for training: %s.", some_of(untrained, 20))


def _check_classes_are_tested(source: Source, untested: set[int], group: str | None) -> None:
    if not untested:
        return
    names = some_of([source.classes[label] for label in sorted(untested)], 20)
    problem = (
        f"Classes that cannot be split, having only one {'photo or group' if group else 'distinct photo'}: {names}."
    )
    if source.from_label_file and all_numbers(source.classes):  # rare values are usual among measurements
        log.warning("%s They go to training.", problem)
    else:
        raise InputError(f"{problem} Add photos, remove the class, or pass {option('test', 0)}.")
