"""What file names tell: whether a file holds records, its split, and which shards of its set are absent."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

_RECORD_SUFFIX = re.compile(r"\.(tf_?records?|records?|tfrecs?|tfr)([-._]|$)", re.I)
_SHARD = re.compile(r"(?P<before>.*?)(?P<index>\d{1,6})(?P<of>[-_]of[-_])(?P<total>\d{1,6})(?P<after>\D.*|)", re.S)
_OTHER_FILE = re.compile(
    r"\.(index|idx|tfindex|json|txt|csv|tsv|md|ya?ml|toml|xml|pbtxt|html|py|sh|ipynb|log|crc|md5|sha\d*|dvc|db|ini"
    r"|lock|partial|part|tmp|bak|crdownload|zip|tar|npy|npz|parquet|arrow|safetensors|pt|onnx|meta|pdf"
    r"|jpe?g|jpe|jfif|jp2|mpo|png|bmp|gif|webp|tiff?|hei[cf]|avif|p[bgp]m)$"
    r"|\.data-\d+-of-\d+$|^events\.out\.tfevents|^(readme|license|checkpoint)$",
    re.I,
)
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev)|(?P<eval>eval(?:uation)?)"
    r"|(?P<test>test(?:ing)?))(?:data(?:set)?|set|images)?"
)


def is_record_name(name: str) -> bool | None:
    """None where only the file's bytes can tell."""
    if _OTHER_FILE.search(name):
        return False
    return True if _RECORD_SUFFIX.search(name) or _SHARD.fullmatch(name) else None


def split_pattern(pattern: str, exists: Callable[[str], bool]) -> tuple[str, str]:
    """The start of a glob that names something as it stands, such as `set[1]/`, escaped; and the rest."""
    for end in reversed([match.start() for match in re.finditer(r"[/\\]|\Z", pattern)]):
        if glob.has_magic(pattern[:end]) and exists(pattern[:end]):
            return glob.escape(pattern[:end]), pattern[end:]
    return "", pattern


def split_named(names: Iterable[str]) -> str | None:
    """The last word for "train", "validation", "eval" or "test" in the first name that has one."""
    for name in names:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        if matches := [match for word in words if (match := _SPLIT_WORD.fullmatch(word.lower()))]:
            return matches[-1].lastgroup
    return None


def natural_order(path: Path) -> list[str | int]:
    """A sort key that puts shard 2 before shard 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.as_posix()))]


def shard_set(path: Path) -> Path:
    """The pattern that a numbered shard shares with the rest of its set; for any other file, its path."""
    match = _SHARD.fullmatch(path.name)
    return path.with_name(match.expand(r"\g<before>*\g<of>\g<total>\g<after>")) if match else path


def missing_shards(paths: Iterable[Path]) -> list[Path]:
    """The absent members of numbered sets, which may count from 0 or from 1."""
    sets: dict[Path, list[re.Match[str]]] = {}
    for path in paths:
        if match := _SHARD.fullmatch(path.name):
            sets.setdefault(shard_set(path), []).append(match)
    missing = []
    for pattern, matches in sets.items():
        present, total = {int(match["index"]) for match in matches}, int(matches[0]["total"])
        first = 1 if total in present and 0 not in present else 0
        before, after = matches[0]["before"], matches[0].string[matches[0].end("index") :]
        digits = min(len(match["index"]) for match in matches)
        absent = (index for index in range(first, first + total) if index not in present)
        missing += [pattern.with_name(f"{before}{index:0{digits}}{after}") for index in absent]
    return missing
