"""Which features hold the image, its label, its size and its name."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchcorn.errors import some_of
from torchcorn.records.format.examples import Features, Values, kind_of
from torchcorn.records.layouts.encoded import image_format
from torchcorn.records.layouts.options import LayoutError, how_to_pass

logger = logging.getLogger(__name__)

# Each list is in order of preference, and matched without regard to case.
_IMAGE_KEYS = ("img_raw", "image_raw", "image/encoded", "image", "img")
_LABEL_KEYS = ("label", "image/class/label", "image/label", "labels", "class", "class_id", "image_class", "target", "y")
_NAME_KEYS = ("image/filename", "filename", "file_name", "image/file_name", "image_name", "img_name", "path", "name")
_PREFIX = r"(.*/|im(g|age)_)?"
_SIZE_PATTERNS = tuple(
    re.compile(_PREFIX + words, re.I)
    for words in ("(height|h|rows)", "(width|w|cols)", "(channels?|depth|c|n(um)?_channels)", "(shape)")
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


@dataclass(frozen=True)
class Keys:
    image: Key
    label: Key | None
    no_label: str  # why there is no label
    sizes: tuple[Key, ...]  # together they give height, width and perhaps channels
    name: Key | None


def choose_keys(features: Features, where: str, image_key: str | None, label_key: str | None) -> Keys:
    for option, name in {"image_key": image_key, "label_key": label_key}.items():
        if name is not None and name not in features:
            raise LayoutError(f"{where}: the {option} {name!r} is not among its features: {_listing(features)}.")
    image = image_key or _image_key(features, where)
    if not _is_readable(features[image]):
        raise LayoutError(f"{where}: {image!r} does not hold one image. `torchcorn.read_examples` reads any features.")

    sizes = size_keys(features)
    labels = [label_key] if label_key else _label_keys(features, where, taken=[image, *(key.name for key in sizes)])
    if len(labels) == 1:
        reason = f"{labels[0]!r} holds neither numbers nor one text, so it cannot be"
    else:
        reason = f"any of {some_of(labels)} could be" if labels else "none of its features looks like"
    advice = how_to_pass(label_key=labels[0] if len(labels) > 1 else "KEY")
    name = _usual(features, _NAME_KEYS)

    def key(name: str) -> Key:
        return Key(name, kind_of(features[name]), len(features[name]))

    return Keys(
        key(image),
        key(labels[0]) if len(labels) == 1 and _is_readable(features[labels[0]]) else None,
        f"{where}: {reason} the label. It has {_listing(features)}. Pass {advice}.",
        sizes,
        key(name) if name and kind_of(features[name]) == "bytes" else None,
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


def _image_key(features: Features, where: str) -> str:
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


def _label_keys(features: Features, where: str, taken: list[str]) -> list[str]:
    if usual := _usual(features, _LABEL_KEYS):
        return [usual]
    free = {key: values for key, values in features.items() if key not in taken and not _NOT_A_LABEL.search(key)}
    numeric = [key for key, values in free.items() if kind_of(values) in ("int64", "float32") and len(values)]
    named = [key for key, values in free.items() if _LABEL_WORD.search(key) and kind_of(values) != "sequence"]
    candidates = [key for key in named if key in numeric] or named or [key for key in numeric if len(free[key]) == 1]
    if len(candidates) == 1 and not named:
        logger.info("%s: assuming that %r is the label, since it is the only other number.", where, candidates[0])
    return candidates


def size_keys(features: Features) -> tuple[Key, ...]:
    integers = {key: len(values) for key, values in features.items() if kind_of(values) == "int64"}
    height, width, channels, shape = (
        next((key for key, count in integers.items() if pattern.fullmatch(key) and count in counts), None)
        for pattern, counts in zip(_SIZE_PATTERNS, [(1,), (1,), (1,), (2, 3)], strict=True)
    )
    names = [height, width, channels] if height and width else [shape]
    return tuple(Key(name, "int64", integers[name]) for name in names if name)


def _usual(features: Features, names: Sequence[str]) -> str | None:
    spelled = {key.lower(): key for key in features}
    return next((spelled[name] for name in names if name in spelled), None)


def _is_text(value: bytes) -> bool:
    text = value[:4096].decode(errors="replace")[:-3]  # the cut may fall inside a character
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _listing(features: Features) -> str:
    return some_of([f"{key} ({kind_of(values)})" for key, values in features.items()], 20) or "no features"
