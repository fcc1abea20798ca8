"""Which features hold the image, its label, its size and its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchcorn.errors import some_of
from torchcorn.records.format.examples import Features, Values, kind_of
from torchcorn.records.layouts.encoded import image_format
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.options import LayoutError, NoLabels, Options, how_to_pass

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


@dataclass(frozen=True)
class Key:
    """A feature as the first record holds it."""

    name: str
    kind: str
    count: int


SizeKeys = dict[Key, slice]  # which of height, width and channels each feature states


@dataclass(frozen=True)
class Keys:
    image: Key
    label: Key | None
    no_label: str  # why there is no label
    sizes: SizeKeys
    name: Key | None
    assumption: str | None


def choose_keys(features: Features, where: str, options: Options, listed: Layout) -> Keys:
    """The user's keys; else those that the model was trained on or that the metadata has `listed`; else by name."""
    given_label, trained = options.label_key if options.labelled else None, options.trained
    for option, name in {"image_key": options.image_key, "label_key": given_label}.items():
        if name is not None and name not in features:
            error = NoLabels if option == "label_key" and name == trained.label_key else LayoutError
            raise error(f"{where}: the {option} {name!r} is not among its features: {_listing(features)}.")

    def first_present(*names: str | None) -> str | None:
        return next((name for name in names if name in features), None)

    def key(name: str) -> Key:
        return Key(name, kind_of(features[name]), len(features[name]))

    image = first_present(options.image_key, trained.image_key, listed.image_key) or _image_key(
        features, where, trained
    )
    if not _is_readable(features[image]):
        raise LayoutError(f"{where}: {image!r} does not hold one image. `torchcorn.read_examples` reads any features.")
    sizes = size_keys(features)
    known = first_present(given_label, trained.label_key, listed.label_key)
    labels = [known] if known else _label_keys(features, [image, *(key.name for key in sizes)], trained)
    label = labels[0] if options.labelled and len(labels) == 1 and _is_readable(features[labels[0]]) else None

    advice = how_to_pass(label_key=labels[0] if len(labels) > 1 else "KEY")
    if len(labels) == 1:
        reason = f"{labels[0]!r} holds neither numbers nor one text, so it cannot be the label"
    elif labels:
        reason = f"any of {some_of(labels)} could be the label"
    elif trained.label_key:
        reason = f"it lacks {trained.label_key!r}, the label that the model was trained on"
    else:
        reason = "none of its features looks like the label"
    assumption = None
    if label and not (known or _usual(features, _LABEL_KEYS) or _LABEL_WORD.search(label)):
        assumption = f"assuming that {label!r}, the only other number, is the label. If that is wrong, pass {advice}"
    name = _usual(features, _NAME_KEYS)
    return Keys(
        key(image),
        key(label) if label else None,
        f"{where}: {reason}. It has {_listing(features)}. Pass {advice}.",
        sizes,
        key(name) if name and kind_of(features[name]) == "bytes" else None,
        assumption,
    )


def image_keys(features: Features) -> list[str]:
    """The features that their name or their bytes mark as an image."""
    if usual := _usual(features, _IMAGE_KEYS):
        return [usual]
    encoded = [key for key, values in features.items() if _is_one_string(values) and image_format(values[0])]
    return encoded or [key for key in _bulky_keys(features) if _IMAGE_WORD.search(key)]


def _bulky_keys(features: Features) -> list[str]:
    """Long lists of numbers, and long byte strings that are not text."""

    def is_bulky(values: Values) -> bool:
        if _is_one_string(values):
            return len(values[0]) >= _MIN_IMAGE_VALUES and not _is_text(values[0])
        return kind_of(values) in ("int64", "float32") and len(values) >= _MIN_IMAGE_VALUES

    return [key for key, values in features.items() if is_bulky(values) and not _LABEL_WORD.search(key)]


def _is_one_string(values: Values) -> bool:
    return kind_of(values) == "bytes" and len(values) == 1


def _is_readable(values: Values) -> bool:
    return _is_one_string(values) or (kind_of(values) in ("int64", "float32") and len(values) > 0)


def _image_key(features: Features, where: str, trained: Layout) -> str:
    if trained.image_key and trained.image_key.lower() not in _IMAGE_KEYS:
        raise LayoutError(
            f"{where}: it lacks {trained.image_key!r}, the image that the model was trained on. "
            f"It has {_listing(features)}. Pass {how_to_pass(image_key='KEY')}."
        )
    candidates = image_keys(features) or [key for key in _bulky_keys(features) if _is_one_string(features[key])]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise LayoutError(
            f"{where}: any of {some_of(candidates)} could be the image. Pass {how_to_pass(image_key=candidates[0])}."
        )
    raise LayoutError(
        f"{where}: these records hold no image that can be recognised, only {_listing(features)}. "
        f"If one of them is the image, pass {how_to_pass(image_key='KEY')}."
    )


def _label_keys(features: Features, taken: list[str], trained: Layout) -> list[str]:
    """The candidates. One usual name may stand in for another, but no other feature for a model's own label."""
    if trained.label_key and trained.label_key.lower() not in _LABEL_KEYS:
        return []
    if usual := _usual(features, _LABEL_KEYS):
        return [usual]
    if trained.label_key and trained.form != "packed":
        return []
    free = {key: values for key, values in features.items() if key not in taken and not _NOT_A_LABEL.search(key)}
    numeric = [key for key, values in free.items() if kind_of(values) in ("int64", "float32") and len(values)]
    named = [key for key, values in free.items() if _LABEL_WORD.search(key) and kind_of(values) != "sequence"]
    return [key for key in named if key in numeric] or named or [key for key in numeric if len(free[key]) == 1]


def size_keys(features: Features) -> SizeKeys:
    found: SizeKeys = {}
    for position, pattern in enumerate(_SIZE_PATTERNS):
        for name in filter(pattern.fullmatch, features):
            count, key = len(stated_sizes(features[name])), Key(name, kind_of(features[name]), len(features[name]))
            if position < 3 and count == 1:
                found[key] = slice(position, position + 1)
                break
            if position == 3 and count in (2, 3) and len(found) < 2:
                found[key] = slice(count)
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


def _usual(features: Features, names: Sequence[str]) -> str | None:
    spelled = {key.lower(): key for key in features}
    return next((spelled[name] for name in names if name in spelled), None)


def _is_text(value: bytes) -> bool:
    text = value[:4096].decode(errors="replace")[:-3]  # the cut may fall inside a character
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _listing(features: Features) -> str:
    return some_of([f"{key} ({kind_of(values)})" for key, values in features.items()], 20) or "no features"
