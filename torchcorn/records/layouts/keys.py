"""Which features hold the image, its label, its size and its name."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torchcorn.errors import some_of
from torchcorn.records.format.examples import Features, Values, kind_of
from torchcorn.records.layouts.encoded import image_format
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.options import Assume, LayoutError, NoLabels, Options, how_to_pass

# Each list is in order of preference, and matched without regard to case.
_IMAGE_KEYS = ("img_raw", "image_raw", "image/encoded", "image", "img")
_LABEL_KEYS = ("label", "image/class/label", "image/label", "labels", "class", "class_id", "image_class", "target", "y")
_NAME_KEYS = ("image/filename", "filename", "file_name", "image/file_name", "image_name", "img_name", "path", "name")
_SIZE_PATTERNS = tuple(
    re.compile(rf"(.*/|im(g|age)?[_ .-]?)?({words})", re.I)
    for words in ("height|h|rows", "width|w|cols|columns", "channels?|depth|c|n(um)?_?channels", "shape|dims")
)
_IMAGE_WORD = re.compile(r"image|img|pixel|jpe?g|png|photo|picture|^x$|^data$", re.I)
_LABEL_WORD = re.compile(r"label|class|categor|target", re.I)
_NOT_A_LABEL = re.compile(r"(^|[^a-z])(id|idx|index|key|size|length|time|timestamp|format|object)($|[^a-z])", re.I)
_MIN_IMAGE_VALUES = 64  # under an unusual key, anything shorter is taken for a name or a table's column

SizeKeys = dict[str, range]  # which of height, width and channels each feature states


class Key(NamedTuple):
    """A feature as the first record holds it."""

    name: str
    kind: str
    length: int | None  # how many values it has, unless that may vary


class Keys(NamedTuple):
    image: Key
    label: Key | None
    no_label: str  # why there is no label
    sizes: SizeKeys
    name: str | None


def choose_keys(features: Features, where: str, options: Options, listed: Layout, assume: Assume) -> Keys:
    """The user's keys; else those that the model was trained on or that the metadata has `listed`; else by name."""
    given_label, trained = options.label_key if options.labelled else None, options.layout or Layout()
    listing = some_of([f"{key} ({kind_of(values)})" for key, values in features.items()], 20) or "no features"
    for option, name in {"image_key": options.image_key, "label_key": given_label}.items():
        if name is not None and name not in features:
            error = NoLabels if option == "label_key" and name == trained.label_key else LayoutError
            raise error(f"{where}: the {option} {name!r} is not among its features: {listing}.")

    def present(*names: str | None) -> list[str]:
        return [name for name in names if name is not None and name in features][:1]

    def question(part: str, candidates: list[str], trained_key: str | None) -> str:
        if len(candidates) > 1:
            doubt = f"any of {some_of(candidates)} could be the {part}"
        elif candidates:
            doubt = f"{candidates[0]!r} holds neither numbers nor one string of bytes, so it cannot be the {part}"
        elif trained_key:
            doubt = f"it lacks {trained_key!r}, the {part} that the model was trained on"
        else:
            doubt = f"these records hold no {part} that can be recognised"
        advice = how_to_pass(**{f"{part}_key": candidates[0] if len(candidates) > 1 else "KEY"})
        return f"{where}: {doubt}. It has {listing}. To name the {part}, pass {advice}."

    images = known = present(options.image_key, trained.image_key, listed.image_key)
    if not images and _may_stand_in(trained.image_key, _IMAGE_KEYS):
        images = image_keys(features) or [key for key in _bulky_keys(features) if _is_one_string(features[key])]
    if not (image := _only_readable(features, images)):
        raise LayoutError(question("image", images, trained.image_key))
    if not known and not _IMAGE_WORD.search(image.name):
        assume(f"assuming that {image.name!r} is the image", image_key="KEY")

    sizes = size_keys(features)
    labels = present(given_label, trained.label_key, listed.label_key)
    if not labels and _may_stand_in(trained.label_key, _LABEL_KEYS):
        labels = _usual(features, _LABEL_KEYS)
    if not labels and (trained.label_key is None or trained.form == "packed"):
        labels = _label_candidates({key: features[key] for key in features if key not in (image.name, *sizes)})
        if options.labelled and len(labels) == 1 and not _LABEL_WORD.search(labels[0]):
            assume(f"assuming that {labels[0]!r}, the only other number, is the label", label_key="KEY")
    label = _only_readable(features, labels) if options.labelled else None
    name = next(iter(_usual(features, _NAME_KEYS)), None)
    image = image if image.kind == "bytes" else image._replace(length=None)
    return Keys(image, label, question("label", labels, trained.label_key), sizes, name)


def image_keys(features: Features) -> list[str]:
    """The features that their name or their bytes mark as an image."""
    named = [key for key in _bulky_keys(features) if _IMAGE_WORD.search(key)]
    strings = {key: values[0] for key, values in features.items() if _is_one_string(values)}
    likely = [key for key, data in strings.items() if key in named or image_format(data)]
    return _usual(features, _IMAGE_KEYS) or likely or named


def size_keys(features: Features) -> SizeKeys:
    found: SizeKeys = {}
    for position, pattern in enumerate(_SIZE_PATTERNS):
        for name in filter(pattern.fullmatch, features):
            count = len(stated_sizes(features[name]))
            if (position < 3 and count == 1) or (position == 3 and count in (2, 3) and len(found) < 2):
                found[name] = range(position, position + 1) if position < 3 else range(count)
                break
    return found


def stated_sizes(values: Values) -> list[int]:
    """The whole numbers in a size feature: a list, text such as "(32, 32, 3)", or the bytes of an integer array."""
    if isinstance(values, np.ndarray):
        numbers = values.tolist()
    elif not _is_one_string(values) or len(data := values[0]) > 64:
        return []
    elif b"\0" not in data:
        numbers = [float(digits) for digits in re.findall(rb"\d+(?:\.\d*)?", data)]
    else:
        words = np.frombuffer(data[: len(data) // 4 * 4], "<i4")
        numbers = words[words != 0].tolist()  # the zeros are the high halves of int64
    numbers = numbers[1:] if len(numbers) == 4 and numbers[0] == 1 else numbers  # a batch of one
    return [int(number) for number in numbers] if all(abs(n) < 2**31 and n % 1 == 0 for n in numbers) else []


def _usual(features: Features, names: Iterable[str]) -> list[str]:
    """The first of these names that is there, if any."""
    return [key for name in names for key in features if key.lower() == name][:1]


def _may_stand_in(trained_key: str | None, usual: tuple[str, ...]) -> bool:
    """One usual name may stand in for another, but no other feature for one that the user picked."""
    return trained_key is None or trained_key.lower() in usual


def _label_candidates(features: Features) -> list[str]:
    free = {key: values for key, values in features.items() if not _NOT_A_LABEL.search(key)}
    numeric = [key for key, values in free.items() if isinstance(values, np.ndarray) and len(values)]
    named = [key for key, values in free.items() if _LABEL_WORD.search(key) and kind_of(values) != "sequence"]
    return [key for key in named if key in numeric] or named or [key for key in numeric if len(free[key]) == 1]


def _bulky_keys(features: Features) -> list[str]:
    """Long lists of numbers, and long byte strings that are not text."""

    def is_bulky(values: Values) -> bool:
        if not _is_one_string(values):
            return isinstance(values, np.ndarray) and len(values) >= _MIN_IMAGE_VALUES
        text = values[0][:4096].decode(errors="replace")[:-3]  # the cut may fall inside a character
        return len(values[0]) >= _MIN_IMAGE_VALUES and ("\ufffd" in text or not "".join(text.split()).isprintable())

    return [key for key, values in features.items() if is_bulky(values) and not _LABEL_WORD.search(key)]


def _only_readable(features: Features, names: list[str]) -> Key | None:
    values = features[names[0]] if len(names) == 1 else []
    is_readable = _is_one_string(values) or (isinstance(values, np.ndarray) and len(values) > 0)
    return Key(names[0], kind_of(values), len(values)) if is_readable else None


def _is_one_string(values: Values) -> bool:
    return isinstance(values, list) and len(values) == 1
