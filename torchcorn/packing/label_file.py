"""Gives photos their labels from a lab's spreadsheet, or from `name label` lines."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import class_value
from torchcorn.packing.entries import SPLIT_SPELLINGS, Entry, refuse_or_skip
from torchcorn.packing.label_table import (
    MAX_LABEL_FILE_BYTES,
    PhotoIndex,
    Table,
    find_delimiter,
    has_photo_suffix,
    read_table,
    read_text,
)
from torchcorn.packing.label_values import DecimalMark, class_names
from torchcorn.packing.split import group_keys
from torchcorn.spelling import option

log = logging.getLogger(__name__)

_LABEL_HEADING = re.compile(
    r"(label|class|category|target|value|moisture)s?([ _]?(name|content|level|pct|percent))?[ _]*(%.*|[(\[].*)?", re.I
)
_ASIDE_HEADING = re.compile(r"(note|comment|remark)s?|(date|time|timestamp|operator)", re.I)
_COUNTER_HEADING = re.compile(r"|#|id|index|row|line|no\.?|nr\.?|unnamed: 0", re.I)


@dataclass(frozen=True)
class LabelOptions:
    file: Path | None = None
    column: str | None = None  # a heading, or a position counted from 1
    decimal: DecimalMark | None = None
    group_column: str | None = None


def shots_by_sample(names: Collection[str]) -> dict[str, list[str]]:
    shots: dict[str, list[str]] = {}
    pattern = r"(?s)^((?:.*/)?.+?)(?:[ _-]+\(?\d+\)?)?(?:\.[^.]*)?$"
    for name, sample in zip(names, group_keys(names, pattern), strict=True):
        shots.setdefault(f"{sample}.*", []).append(name)
    return shots


def tables_of_photos(files: Sequence[Path], photos: Sequence[Entry]) -> list[Path]:
    index = PhotoIndex(photo.name for photo in photos if files)
    return [file for file in files if _names_photos(file, index, len(photos))]


def tables_of_samples(files: Sequence[Path], photos: Sequence[Entry]) -> list[Path]:
    """Tables with one row for all the shots of a sample."""
    samples = shots_by_sample([photo.name for photo in photos if files])
    index = PhotoIndex(samples)
    return [file for file in files if _names_photos(file, index, len(samples))]


def repeats_folders(path: Path, photos: Sequence[Entry]) -> bool:
    """Whether most rows of a table say no more than the photo's class folder does."""
    classes = {photo.name: photo.class_name for photo in photos}
    rows = read_table(path, PhotoIndex(classes)).rows

    def meanings(names: Iterable[str]) -> set[str | float]:
        return {name.casefold() if (value := class_value(name)) is None else value for name in names}

    return 2 * sum(bool(meanings(row.cells) & meanings(map(classes.__getitem__, names))) for row, names in rows) > len(
        rows
    )


def _names_photos(path: Path, index: PhotoIndex, photo_count: int) -> bool:
    """Whether a text file is a table of these photos, rather than a note that mentions one."""
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        return False
    text = read_text(path)
    delimiter = find_delimiter(text, index)
    if delimiter is None:
        return False
    if path.suffix.lower() != ".txt" or path.stem.lower() in SPLIT_SPELLINGS:
        return True
    try:
        table = read_table(path, index)
    except InputError:  # a table, then, and reading it in earnest will say what is wrong
        return True
    return len(table.rows) > len(table.strays) and 4 * len(table.rows) >= photo_count


def label_photos(
    root: Path, files: Sequence[Path], photos: Sequence[Entry], options: LabelOptions, skip_bad: bool
) -> list[Entry]:
    """The photos with their labels, from one file, or from one for each split such as train.txt and test.txt."""
    splits = [_split_of(file, root) for file in files]
    if len(files) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise InputError(
            f"Several files could hold the labels: {some_of(files)}. Choose with {option('labels', 'FILE')}."
        )
    labelled: dict[str, Entry] = {}
    problems: list[str] = []
    mentioned: set[str] = set()
    for file, split in zip(files, splits, strict=True):
        own = [photo for photo in photos if SPLIT_SPELLINGS.get(photo.name.partition("/")[0].lower(), "") == split]
        scope = {photo.name: photo for photo in own or photos}
        shots, index = {name: [name] for name in scope}, PhotoIndex(scope)
        if find_delimiter(read_text(file), index) is None:  # No row names a photo, so they may name samples.
            shots = shots_by_sample(scope)
            index = PhotoIndex(shots)
        table = read_table(file, index)
        mentioned.update(name for _, keys in table.rows for key in keys for name in shots[key])
        labels = {name: label for key, label in _read_labels(table, options, problems).items() for name in shots[key]}
        for name, (class_name, row_split) in labels.items():
            if name in labelled:
                raise InputError(f"{name} is in {file} and in the list of another split. Keep it in one.")
            given = row_split or (split if len(files) > 1 else None) or scope[name].split
            labelled[name] = scope[name]._replace(class_name=class_name, split=given)
    problems += [f"{photo.image}: not in {some_of(files)}" for photo in photos if photo.name not in mentioned]
    refuse_or_skip("Photos and labels that do not pair up", problems, skip_bad)
    return [labelled[photo.name] for photo in photos if photo.name in labelled]


def _split_of(file: Path, root: Path) -> str | None:
    words = re.split(r"[^a-z]+", (file.parent.name if file.parent.parent == root else file.stem).lower())
    return next((SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS), None)


def _read_labels(table: Table, options: LabelOptions, problems: list[str]) -> dict[str, tuple[str, str | None]]:
    """Each photo's class name, and its split if the table has a column for that. Adds to `problems`."""
    _check_rows(table)
    others = sorted({i for row, _ in table.rows for i, cell in enumerate(row.cells) if cell} - {table.name_column})
    split_columns = [i for i in others if all(row.cell(i).lower() in SPLIT_SPELLINGS for row, _ in table.rows)]
    column = _label_column(table, [i for i in others if i not in split_columns], options.column)
    log.info("Labels come from %s, column %s.", table.path, (table.header and table.header.cell(column)) or column + 1)
    cells = {row.line: row.cell(column) for row, _ in table.rows}
    names, faults = class_names(table.path, cells, options.decimal, table.delimiter)

    labels: dict[str, tuple[str, str | None]] = {}
    first_lines: dict[str, int] = {}
    for row, (photo,) in table.rows:
        if row.line in faults:
            problems.append(f"{table.path}, line {row.line} ({photo}): {faults[row.line]}")
            continue
        label = names[row.line], SPLIT_SPELLINGS[row.cell(split_columns[0]).lower()] if split_columns else None
        first = first_lines.setdefault(photo, row.line)
        if labels.setdefault(photo, label) != label:
            raise InputError(f"{table.path}, lines {first} and {row.line} disagree about {photo}. Keep one of them.")

    passed_over = []
    for row in table.strays:
        name = row.cell(table.name_column)
        if has_photo_suffix(name):
            hint = "; save the file as CSV UTF-8" if "\ufffd" in name else ""
            problems.append(f"{table.path}, line {row.line}: there is no photo {name}{hint}")
        else:
            passed_over.append(f"{row.line} ({name})")
    if passed_over:
        log.warning("%s: these lines name no photo, and were passed over: %s.", table.path, some_of(passed_over))
    return labels


def _check_rows(table: Table) -> None:
    for row, photos in table.rows:
        place = f"{table.path}, line {row.line}"
        if len(photos) > 1:
            name = row.cell(table.name_column)
            raise InputError(f"{place}: {name} could be {some_of(photos)}. Write its folder and its suffix too.")
        if table.header and table.delimiter == ",":
            headings = max(i + 1 for i, cell in enumerate(table.header.cells) if cell)
            if any(re.fullmatch(r"\d+\s*%?", cell) for cell in row.cells[headings:]):
                raise InputError(
                    f"{place} has more cells than there are headings, as when a decimal comma splits a number. "
                    "Give every column a heading, or save the file with semicolons."
                )


def _label_column(table: Table, candidates: list[int], wanted: str | None) -> int:
    headings = {i: table.header.cell(i) if table.header else "" for i in candidates}
    listing = "; ".join(f"{i + 1}: {headings[i] or table.rows[0][0].cell(i)}" for i in candidates)
    place = f"{table.path}, line {(table.header or table.rows[0][0]).line}"
    if not candidates:
        raise InputError(f"{place}: no column holds labels.")
    if wanted is not None:
        chosen = [i for i in candidates if headings[i].casefold() == normalize("NFKC", wanted).strip().casefold()]
        chosen = chosen or [i for i in candidates if wanted == str(i + 1)]
        if len(chosen) != 1:
            raise InputError(f"{place}: {option('label_column', wanted)} does not pick one of the columns ({listing}).")
        return chosen[0]

    def counts_rows(column: int) -> bool:
        cells = [row.cell(column) for row, _ in table.rows]
        return all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)

    if table.header and len(candidates) > 1:
        named = [i for i in candidates if _LABEL_HEADING.fullmatch(headings[i])]
        counters = [i for i in candidates if _COUNTER_HEADING.fullmatch(headings[i]) and counts_rows(i)]
        candidates = named or [i for i in candidates if i not in counters and not _ASIDE_HEADING.fullmatch(headings[i])]
    if len(candidates) != 1:
        raise InputError(
            f"{place}: which column holds the labels ({listing})? Choose with {option('label_column', 'N')}."
        )
    promised = table.header and any(map(_LABEL_HEADING.fullmatch, table.header.cells))
    if promised and not _LABEL_HEADING.fullmatch(headings[candidates[0]]):
        raise InputError(
            f"{place}: the column headed as the labels is empty. Pass {option('label_column', 'N')} ({listing})."
        )
    return candidates[0]
