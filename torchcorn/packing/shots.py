"""Recognises several shots of each sample by their names, so that none is tested on after training on its twin."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection

from torchcorn.packing.classes import class_value
from torchcorn.packing.entries import Source
from torchcorn.packing.split import MANY_CLASSES, group_keys
from torchcorn.spelling import option

log = logging.getLogger(__name__)

# The path less its suffix and a short counter: a10_3.jpg, a10-03.jpg and `a10 (3).jpg` all give a10.
_SHOT_PATTERN = r"^((?:.*/)?.+?)(?:[ _-]+\(?\d{1,2}\)?)?(?:\.[^.]*)?$"
_MOST_SHOTS = 12  # a longer series more likely counts the samples of a class
_FEWEST_SAMPLES = 8


def shot_group(source: Source, announce: bool) -> str | None:
    """The group pattern for a source that was given none."""
    if not _has_numbered_shots(source):
        return None
    if announce:
        log.info(
            "The names look like numbered shots of samples, so each sample stays in one split. "
            "With %s, photos are split one by one.",
            option("group", ".+"),
        )
    return _SHOT_PATTERN


def shots_by_sample(names: Collection[str]) -> dict[str, list[str]]:
    """Each sample's photos. The key ends like a file name, so that a dot in the sample's name is not taken for one."""
    shots: dict[str, list[str]] = defaultdict(list)
    for name, sample in zip(names, group_keys(names, _SHOT_PATTERN), strict=True):
        shots[f"{sample}.*"].append(name)
    return dict(shots)


def _has_numbered_shots(source: Source) -> bool:
    """Whether the names fall into short series, mostly under one label, that are more than the classes themselves."""
    if source.shape or any(sample.split != "train" for sample in source.samples):
        return False
    keys = group_keys((sample.name for sample in source.samples), _SHOT_PATTERN)
    sizes = Counter(keys)
    series: dict[str, set[str]] = defaultdict(set)
    for key, sample in zip(keys, source.samples, strict=True):
        series[sample.class_name].add(key)
    in_short_series = sum(size for size in sizes.values() if 1 < size <= _MOST_SHOTS)
    if len(sizes) < _FEWEST_SAMPLES or 2 * in_short_series < len(keys):
        return False
    if sum(map(len, series.values())) > 1.2 * len(sizes):  # Series that cross labels are batches, not samples.
        return False
    return min(map(len, series.values())) > 1 or _holds_measurements(source)


def _holds_measurements(source: Source) -> bool:
    """Measured values, unlike numbered classes, may have one sample each."""
    values = [value for name in source.classes if (value := class_value(name)) is not None]
    is_a_scale = len(values) > MANY_CLASSES or any(value % 1 for value in values)
    return source.from_label_file and len(values) == len(source.classes) and is_a_scale
