"""Which physical sample each photo shows, so that no sample is tested on after training on another shot of it."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import looks_measured, portable_name
from torchcorn.packing.entries import Source
from torchcorn.packing.split import MANY_CLASSES, group_keys
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.layouts.manifest import Basis, Origins, read_manifest, read_names, read_stored_origins
from torchcorn.spelling import option

log = logging.getLogger(__name__)

# What follows the sample in a10_3, a10-shot3, `a10 (3)`, a10_top and a10b.
_SHOT = re.compile(r"(?:[ _.-](?:\(\d+\)|[a-z]*\d+)|\(\d+\)|(?<=\d)(?:[ _-][^\W\d_]+|[a-z]))\Z", re.I)
_VIEW = "(?:top|bottom|side|front|back|left|right)"
_SHOT_WORD = rf"(?:(?:rep|replicate|shot|take|view)[ _-]?\d+|{_VIEW}(?:[ _-]?\d{{1,4}})?)"
_DATE = r"20\d\d-?[01]\d-?[0-3]\d"
# Shots that are marked elsewhere in the path, as in a10_top_2, a10_rep2_20260301, top_a10 and a10/top/2.
_OTHER_SHOTS = (
    (re.compile(rf"(?<=\d)[ _-]{_VIEW}[ _-]?\d+\Z|[ _-]{_SHOT_WORD}[ _-]{_DATE}[ _T\d.-]*\Z", re.I), "_1"),
    (re.compile(rf"(?<![^/]){_VIEW}[ _-]([^\W\d_]+\d+)([ _-]\d+)?\Z", re.I), r"\1_1"),
    (re.compile(rf"(?<=\d)/{_VIEW}/", re.I), "/"),
)
# What Roboflow adds to each of its altered copies of a photo, and file managers to theirs.
_COPY = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?|heic))*\.rf\.\w+\Z|( -)? copy( \(?\d+\)?)?\Z", re.I)
# A word for any photo or sample, then a running number or the time: IMG_0001, PXL_20240131_101500, sample 7.
_NO_SAMPLE = re.compile(
    r"_?(img|image|mvimg|mg|dsc[fn]?|pxl|dji|photo|foto|pic|picture|frame|scan|sample)?[ _-]*"
    r"(\(?\d+\)?|20\d{6}[_-](\d{6,9}|wa\d+))?",
    re.I,
)
# A start of a name that may be a sample's: it ends as P1 does, or holds a number and no year.
_ID = re.compile(r"[^\W\d_]\d+\Z|\A(?!.*(?<!\d)20[0-3]\d).*\d")
_MOST_WORDS = 4
_ENOUGH_SERIES = 8
_LONG_SERIES = 30
_BASES = {"names": "their names", "folders": "their folders", "sheet": "the label file", "group": "the group given"}


def find_origins(source: Source, group: str | None, may_ask: bool = False) -> tuple[Origins, Basis | None]:
    """Each photo's sample and lot, and what told them. A group that the user gave is the lot, and has the last word.

    Names that only hint at samples are a question with `may_ask`. Otherwise their photos are kept together.
    """
    entries = source.entries
    stated = group_keys([entry.name for entry in entries], group) if group else [entry.lot for entry in entries]
    if stated == [_last(entry.name) for entry in entries]:  # photo by photo, though each folder may have its 1.jpg
        stated = [entry.name for entry in entries]
    keys, basis = _sample_keys(source)
    if not any(stated) and basis != "sheet":
        keys, basis = _hinted_keys(source, keys, may_ask) or (keys, basis)
    lots = [lot or key or entry.name for lot, key, entry in zip(stated, keys, entries, strict=True)]
    # Photos with different labels are not averaged as one sample, though their lot keeps them together.
    parts = [(key or lot, lot, entry.class_name) for key, lot, entry in zip(keys, lots, entries, strict=True)]
    namesakes = Counter(name for name, _, _ in set(parts))
    samples = [part[0] if namesakes[part[0]] == 1 else ", ".join(dict.fromkeys(part)) for part in parts]
    return Origins(samples, lots), basis or ("group" if any(stated) else None)


def announce(origins: Origins, basis: Basis | None) -> None:
    if basis is None:
        log.info(
            "Nothing says which sample each photo shows, so the photos were taken as independent. "
            "If there are several shots of a sample, pass %s, or %s for a label file.",
            option("group", "REGEX"),
            option("group_column", "HEADING"),
        )
        return
    photos, samples, lots = len(origins.samples), len(set(origins.samples)), len(set(origins.lots))
    log.info(
        "Going by %s, the %s photos show %s samples%s, such as %s. Each stays in one split.%s",
        _BASES[basis],
        f"{photos:,}",
        f"{samples:,}",
        f" in {lots:,} lots" * (lots < samples),
        Counter(origins.samples).most_common(1)[0][0],
        f" With {option('group', '.+')}, photos are split one by one."
        * (basis != "sheet" and lots == samples < photos),
    )


def read_origins(folder: Path, split: str) -> Origins | None:
    """The sample and lot of each record that `pack` wrote from photos. None for any other records."""
    manifest = read_manifest(folder)
    if manifest is None or (names := read_names(folder, split)) is None:
        return None
    if manifest.version > 1:
        return read_stored_origins(folder, split)
    keys = group_keys(names, manifest.group) if manifest.group else names  # version 1 stored only the pattern
    return Origins(keys, keys)


def samples_of(
    photos: Sequence[str | Path], group: str | None = None, stated: Mapping[Path, str] | None = None
) -> list[str]:
    """The sample of each unlabelled photo: as `stated`, else by `group`, its name or its folder, else itself."""
    if stated:
        others = iter(samples_of([photo for photo in photos if Path(photo) not in stated], group))
        return [stated.get(Path(photo)) or next(others) for photo in photos]
    paths = [portable_name(Path(os.path.abspath(photo)).as_posix()) for photo in photos]  # noqa: PTH100 - drops `..`
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - cut back to a whole folder
    names = [path[start:] for path in paths]
    stems, dates = list(map(less_view, names)), list(map(_date_in, names))
    series, folders = _by_date(less_shot(stems), dates, dates), [stem.rpartition("/")[0] for stem in stems]
    if len(set(series)) == 1 and not re.search(r"\d", series[0]):  # heap_1 and heap_2 are two heaps
        series = [""] * len(names)
    keys = folders if _folders_say_more(folders, series) else series
    if group:
        try:
            lots = group_keys(names, group)
        except InputError:  # the pattern may look for the folder that all of them share
            lots = group_keys(paths, group)
        lots_of_key = Counter(key for key, _ in set(zip(keys, lots, strict=True)))
        return [key if key and lots_of_key[key] == 1 else lot for key, lot in zip(keys, lots, strict=True)]
    if names and not any(keys):
        log.info(
            "Neither names nor folders say which sample each photo shows, so each was taken as its own sample. "
            "To join shots, put a sheet with the columns Photo and Sample beside them."
        )
    return [key or name for key, name in zip(keys, names, strict=True)]


def less_suffix(name: str) -> str:
    return name.rpartition(".")[0] if "." in _last(name) else name


def less_view(name: str) -> str:
    """The path without its suffix, and with any view or replicate turned into a plain shot."""
    stem = _original(name)
    for pattern, shot in _OTHER_SHOTS:
        stem = pattern.sub(shot, stem)
    return stem


def less_shot(stems: Sequence[str]) -> list[str]:
    """What each path has in common with the other shots of its series; "" where it has no shot, as a camera's."""
    keys = [
        ""
        if _NO_SAMPLE.fullmatch(own) or not (match := _SHOT.search(own, 1))
        else stem.removesuffix(own) + own[: match.start()].rstrip(" _-")
        for stem, own in zip(stems, map(_last, stems), strict=True)
    ]
    known = set(keys)  # a10.jpg is the first shot of a10_2.jpg
    return [stem if stem in known else key for stem, key in zip(stems, keys, strict=True)]


def _sample_keys(source: Source) -> tuple[list[str], Basis | None]:
    """What the sheet, the names or the folders call each photo's sample; "" where they do not say."""
    stated = [entry.sample for entry in source.entries]
    samples = len(set(stated))
    repeats = any(stated) and samples < len(stated)
    # A column that numbers the shots, 1 to 5 under every label, yields to names that tell the samples apart.
    if repeats and len({(entry.sample, entry.class_name) for entry in source.entries}) < 2 * samples:
        return stated, "sheet"
    names = [entry.name for entry in source.entries]
    if (depth := source.split_depth) is not None:
        inner = ["/".join(parts[:depth] + parts[depth + 1 :]) for parts in (name.split("/") for name in names)]
        names = inner if len(set(inner)) == len(inner) else names  # else each split numbers its own samples
    views_are_classes = any(re.fullmatch(_VIEW, name, re.I) for name in source.classes)
    stems = list(map(less_suffix if views_are_classes else less_view, names))
    labels = [entry.class_name for entry in source.entries]
    series = _that_are_samples(_by_date(less_shot(stems), list(map(_date_in, names)), labels), source)
    folders = _that_are_samples([stem.rpartition("/")[0] for stem in stems], source)
    if _folders_say_more(folders, series):
        return folders, "folders"
    # Even with one shot of each, the samples' own names tell a later score which of them were trained on.
    are_named = repeats or any(entry.sample not in ("", entry.name) for entry in source.entries)
    originals = list(map(_original, names))
    copies = Counter(originals)
    series = [key or own * (copies[own] > 1) for key, own in zip(series, originals, strict=True)]
    return (series, "names") if any(series) else (stated, "sheet" if are_named else None)


def _hinted_keys(source: Source, keys: list[str], may_ask: bool) -> tuple[list[str], Basis] | None:
    """Larger samples than `keys`, if names begin alike under one label, or photos in a row share a measured value."""
    names, labels = [entry.name for entry in source.entries], [entry.class_name for entry in source.entries]
    values_tell = _has_fractions(source) and len(source.classes) > MANY_CLASSES
    shots_of = Counter(key for key, _ in set(zip(keys, map(_original, names), strict=True)) if key)  # copies aside
    in_series = sum(shots_of[key] > 1 for key in keys)
    if 2 * in_series >= len(keys) and not values_tell:
        return None

    def count(keys: list[str]) -> int:
        return len({(key or name, label) for key, name, label in zip(keys, names, labels, strict=True)})

    for words in range(1, _MOST_WORDS + 1):
        pattern = "^[^ _.-]+" if words == 1 else f"^(?:[ _.-]*[^ _.-]+){{1,{words}}}"
        starts = [match[0] if (match := re.match(pattern, _last(name))) else "" for name in names]
        if len(set(starts)) == len(starts):
            break
        pairs = zip(names, starts, strict=True)
        paths = [name.removesuffix(_last(name)) + start if _ID.search(start) else "" for name, start in pairs]
        found = _that_are_samples(paths, source)
        if 1.5 * count(found) > count(keys):
            continue
        if may_ask:
            largest = Counter(filter(None, found)).most_common(1)[0][0]
            shots = [name for name, key in zip(names, found, strict=True) if key == largest]
            raise InputError(
                f"Do {some_of(shots, 3)} show one sample? They begin alike and have one label, as do others. "
                f"If so, pass {option('group', pattern)}, or the score would flatter the model. "
                f"If every photo shows another sample, pass {option('group', '.+')}."
            )
        return [key or own for key, own in zip(found, keys, strict=True)], "names"
    # One measurement was made of one sample, whatever the camera called its shots.
    repeats = sum(one == other for (_, one), (_, other) in pairwise(sorted(zip(names, labels, strict=True))))
    if 2 * in_series < len(keys) <= 3 * repeats and any(found := _that_are_samples(labels, source)):
        log.info("Photos in a row have the same value, so each value is one sample. A Sample column overrules that.")
        return found, "sheet"
    return None


def _original(name: str) -> str:
    return _COPY.sub("", less_suffix(name))


def _by_date(keys: list[str], dates: list[str], facts: list[str]) -> list[str]:
    """A name that comes back with other `facts`, as a sample does while it dries, is a sample for each date."""
    kinds = Counter(key for key, _ in set(zip(keys, facts, strict=True)))
    pairs = zip(keys, dates, strict=True)
    return [f"{key}_{date}" if key and date and date not in key and kinds[key] > 1 else key for key, date in pairs]


def _date_in(name: str) -> str:
    return match[1] if (match := re.search(rf"{_SHOT_WORD}[ _-]({_DATE})", _last(name), re.I)) else ""


def _has_fractions(source: Source) -> bool:
    values = list(map(class_value, source.classes))
    return len(values) >= _ENOUGH_SERIES and None not in values and any(value and value % 1 for value in values)


def _that_are_samples(keys: list[str], source: Source) -> list[str]:
    """The keys, less those that are something else: a batch has several labels, and cat_1, cat_2... is a class."""
    labels: dict[str, list[str]] = defaultdict(list)
    for key, entry in zip(keys, source.entries, strict=True):
        labels[key].append(entry.class_name)
    class_sizes = Counter(entry.class_name for entry in source.entries)
    measured = len(class_sizes) >= _ENOUGH_SERIES and looks_measured(source.classes)
    fractions = _has_fractions(source)

    def is_sample(name: str, label: str, shots: int) -> bool:
        if shots < 0.8 * class_sizes[label]:
            return shots <= _LONG_SERIES or bool(_digits(name))  # beagle_1 to beagle_200 are many dogs
        if _digits(name) == _digits(label):  # The name only repeats the value, as the tutorial's classes do.
            return fractions and (source.from_label_file or len(class_sizes) > MANY_CLASSES)
        return fractions or (measured and bool(_digits(name)))

    found = {
        key
        for key, own in labels.items()
        if key and len(own) > 1 and len(set(own)) == 1 and is_sample(_last(key), own[0], len(own))
    }
    is_the_rule = 2 * sum(len(labels[key]) for key in found) >= len(keys)
    if not is_the_rule or len(found) < _ENOUGH_SERIES:  # A few series such as cat and kitten are kinds, not samples.
        found = {key for key in found if _digits(_last(key))}
    if _variety(list(found)) < 3:
        return [""] * len(keys)
    return [key if is_the_rule or key in found else "" for key in keys]


def _folders_say_more(folders: Sequence[str], series: Sequence[str]) -> bool:
    """True of a10/top_1.jpg and a10/a10_top_1.jpg, and not of may/a10_1.jpg."""
    repeated = all(
        folder and (not key or re.match(rf"{re.escape(_last(folder))}(?![^\W_])", _last(key)))
        for folder, key in zip(folders, series, strict=True)
    )
    return any(folders) and (repeated or _variety(folders) > _variety(series))


def _variety(keys: Sequence[str]) -> int:
    return len({_last(key) for key in keys if key})


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text).strip("0") or "0" * ("0" in text)
