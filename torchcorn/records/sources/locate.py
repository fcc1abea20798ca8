"""From what the user typed (a file, glob, folder or address, or several) to the record files of each split."""

import glob
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchcorn.errors import InputError, some_of
from torchcorn.records.layouts.manifest import read_manifest
from torchcorn.records.layouts.metadata import SPLITS, Metadata, is_metadata, read_metadata
from torchcorn.records.photos import photo_files, visible_entries
from torchcorn.records.sources.compression import HEAD_BYTES, starts_like_records
from torchcorn.records.sources.naming import (
    is_record_name,
    missing_shards,
    natural_order,
    shard_set,
    split_named,
    split_pattern,
)
from torchcorn.records.sources.remote import Remote, is_remote

logger = logging.getLogger(__name__)

Address = str | os.PathLike[str]
Source = Address | Sequence[Address]


@dataclass(frozen=True)
class Group:
    """Files that belong together: one split of a folder, or the files that the user named."""

    source: str
    files: tuple[Path, ...]
    missing: tuple[Path, ...] = ()
    split: str | None = None  # None for named files; a folder's leftovers are "other"
    subfolder: str = ""  # set where a folder holds a separate set of records further down
    remote: Remote | None = None

    @property
    def title(self) -> str:
        folder = f"{self.source.rstrip('/')}/{self.subfolder}" if self.subfolder else self.source
        return f"{folder} ({self.split})" if self.split else folder

    def present(self) -> list[Path]:
        """The files that exist, fetched if they are remote."""
        if self.remote:
            self.remote.fetch(self.files)
        return list(self.files)

    def complete(self) -> list[Path]:
        if self.missing:
            raise InputError(
                f"{self.title} lacks {len(self.missing):,} of its {len(self.missing) + len(self.files):,} files: "
                f"{some_of([path.name for path in self.missing])}. Restore them, or name the files to read one by one."
            )
        return self.present()


class Splits(Mapping[str, list[Path]]):
    """Each split's files. A split is checked, and fetched if remote, only when it is looked up."""

    def __init__(self, groups: Sequence[Group]) -> None:
        by_split = {name: [group for group in groups if (group.split or "train") == name] for name in SPLITS}
        self._groups = {name: members for name, members in by_split.items() if members}

    def __getitem__(self, split: str) -> list[Path]:
        return [path for group in self._groups[split] for path in group.complete()]

    def __contains__(self, split: object) -> bool:
        return split in self._groups

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)


def find_splits(source: Source) -> Splits:
    """Files by "train", "validation" and "test". Named files, and a folder without split names, are "train"."""
    return Splits([group for address in _addresses(source) for group in _one_set(_groups_at(address))])


def find_files(source: Source, split: str | None = None) -> list[Path]:
    """Named files as they are, and one split of each folder: by default "train", or the only one that it has."""
    files = []
    for address in _addresses(source):
        groups = {group.split: group for group in _one_set(_groups_at(address))}
        if None in groups or (split is None and len(groups) == 1):
            files += next(iter(groups.values())).complete()
        elif (split or "train") in groups:
            files += groups[split or "train"].complete()
        else:
            title = next(iter(groups.values())).source
            raise InputError(f"{title} has no {split or 'train'} split. It has: {', '.join(map(str, groups))}.")
    if len(files) > 1 and (missing := missing_shards(files)):
        logger.warning("Reading part of a numbered set, without %s.", some_of([path.name for path in missing]))
    return files


def find_groups(source: Source) -> list[Group]:
    """Every record file that `source` holds. Shards named one by one, as a shell does for a glob, form one group."""
    sets: dict[object, list[Group]] = {}
    for group in (group for address in _addresses(source) for group in _groups_at(address)):
        is_one_file = group.split is None and len(group.files) == 1 and not group.remote
        sets.setdefault(shard_set(group.files[0]) if is_one_file else len(sets), []).append(group)
    groups = []
    for key, members in sets.items():
        files = tuple(dict.fromkeys(path for member in members for path in member.files))
        groups.append(members[0] if files == members[0].files else Group(str(key), files, tuple(missing_shards(files))))
    return groups


def holds_records(source: Source) -> bool:
    """Whether `source` is meant as records, as opposed to photos or another kind of data."""
    address = _addresses(source)[0]
    if is_remote(address):
        return True
    path = Path(address).expanduser()
    if path.is_file():
        return _is_record_file(path, _head)
    if not path.is_dir():
        return _is_pattern(address) or bool(is_record_name(path.name))
    if read_metadata(path):
        return True
    records = [file for file in _files_below(path) if _is_record_file(file, _head)]
    if not records or any(file.parent == path for file in records):
        return bool(records)
    # `pack` or a run may have written into the photo folder itself. A picture beside records is only an illustration.
    homes = {file.parent for file in records}
    if not any(map(read_manifest, homes)):
        homes.add(path)
    return all(photo.parent in homes for photo in photo_files(path))


def _addresses(source: Source) -> list[str]:
    addresses = [os.fspath(address) for address in ([source] if isinstance(source, str | os.PathLike) else source)]
    if not addresses or "" in addresses:
        raise InputError("No records were named: give a file, a glob, a folder or an address.")
    return addresses


def _is_pattern(address: str) -> bool:
    return any(character in address for character in "*?[")


def _groups_at(address: str) -> list[Group]:
    head: Callable[[Path], bytes] = _head
    remote = folder = None
    pattern = address
    if is_remote(address):
        remote = Remote(address)
        address, folder, paths, head = remote.address, remote.folder, remote.paths, remote.head
        pattern = remote.pattern
        if folder is None and not pattern:
            return [Group(address, tuple(paths), remote=remote)]
    elif (path := Path(address).expanduser()).is_file():
        return [Group(address, (path,))]
    elif path.is_dir():
        folder, paths = path, list(_files_below(path))
    elif path.exists():
        raise InputError(f"{address} is a pipe or device, which cannot be read in any order. Save it to a file.")
    elif _is_pattern(address):
        start, pattern = split_pattern(str(path), os.path.isdir)
        paths = [Path(name) for name in glob.glob(start + pattern, recursive=True) if Path(name).is_file()]  # noqa: PTH207
    else:
        raise InputError(f"{address}: no such file or folder.")

    if folder:
        paths = [path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    files = sorted((path for path in paths if _is_record_file(path, head)), key=natural_order)
    if folder:
        groups = _folder_groups(address, folder, files, {path.parent for path in paths if is_metadata(path.name)})
    else:  # brackets pick shards on purpose; a plain star means the whole set
        groups = [Group(address, tuple(files), () if "[" in pattern else tuple(missing_shards(files)))] if files else []
    if not groups:
        raise InputError(f"{address}: no TFRecord files there." if paths or folder else f"{address} matches no file.")
    if passed_over := sorted(path.name for path in set(paths) - set(files) if is_record_name(path.name) is None):
        logger.warning("%s: passing over %s, which hold no records.", address, some_of(passed_over))
    return [replace(group, remote=remote) for group in groups]


def _folder_groups(address: str, root: Path, files: list[Path], described: set[Path]) -> list[Group]:
    metadata = {folder: found for folder in sorted(described) if (found := read_metadata(folder))}
    root_has_records = root in metadata or any(path.parent == root for path in files)
    homes: dict[Path, list[Path]] = {folder: [] for folder in metadata}
    for path in files:
        in_split_folder = split_named(path.parent.relative_to(root).parts) is not None
        apart = path.parent in metadata or (root_has_records and not in_split_folder)
        homes.setdefault(path.parent if apart else root, []).append(path)

    groups = []
    for home, members in homes.items():
        subfolder = "" if home == root else home.relative_to(root).as_posix()
        present = set(members)
        for split, wanted in _by_split(home, members, metadata.get(home)).items():
            missing = [path for path in wanted if path not in present] or missing_shards(wanted)
            there = tuple(path for path in wanted if path in present)
            groups.append(Group(address, there, tuple(missing), split, subfolder))
    return groups


def _by_split(home: Path, files: list[Path], metadata: Metadata | None) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {}
    if metadata:
        for name, listed in metadata.splits.items():
            # Only a whole word counts here: TFDS's "test_v2" or "train_extra" is a split of its own.
            named.setdefault((name.isalpha() and split_named([name])) or name, []).extend(listed.files)
        known = {path for paths in named.values() for path in paths}
        named.setdefault("other", []).extend(path for path in files if path not in known)
    else:
        present = set(files)
        for path in files:
            is_copy = path.suffix == ".gz" and path.with_suffix("") in present
            split = split_named(path.relative_to(home).parts) or "unnamed"
            named.setdefault("other" if is_copy else split, []).append(path)
        named.setdefault("other" if "train" in named else "train", []).extend(named.pop("unnamed", []))
    # TensorFlow's CIFAR-10 script writes train, validation and eval, where eval is the test split.
    if "eval" in named and (free := [name for name in SPLITS[1:] if name not in named]):
        named[free[0]] = named.pop("eval")
    return {name: named[name] for name in dict.fromkeys([*SPLITS, *named]) if named.get(name)}


def _one_set(groups: list[Group]) -> list[Group]:
    """The groups of the one data set that a folder stands for."""
    subfolders = sorted({group.subfolder for group in groups})
    if subfolders[0] and len(subfolders) > 1:
        raise InputError(f"{groups[0].source} holds several sets of records. Name one: {some_of(subfolders)}.")
    if unused := [path.name for group in groups if group.split == "other" for path in group.files]:
        logger.warning("%s: %s belong to no split, and are left out.", groups[0].source, some_of(unused))
    return [group for group in groups if group.subfolder == subfolders[0]]


def _files_below(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link back up the tree
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from _files_below(folder / entry.name, ancestors | {real})
        elif entry.is_file() or (entry.is_symlink() and is_record_name(entry.name)):
            yield folder / entry.name


def _is_record_file(path: Path, head: Callable[[Path], bytes]) -> bool:
    verdict = is_record_name(path.name)
    return starts_like_records(head(path)) if verdict is None else verdict


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
