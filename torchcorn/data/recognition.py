"""The one rule for what may be scored: no image that a model has seen, and no other shot of such a sample.

An image is known again by its pixels, by the file that it was packed from, or, where it was resized in a way that
neither of those survives, by a sketch. A sample is known by such an image, or by its name together with its label.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from torchcorn.data.samples import Samples, evenly_spaced
from torchcorn.data.sketches import copies_among, nearest_sketches, sketch
from torchcorn.packing.shots import less_shot, less_suffix, less_view
from torchcorn.records.layouts.class_names import class_value
from torchcorn.runs.card import ModelCard
from torchcorn.runs.seen import Seen

logger = logging.getLogger(__name__)

MAX_SKETCHES = 2**14
_MARK = np.dtype("<u8")
# How far a copy's sketch may lie, where sketches have about length 1, and the share of new images that pass for one.
_FARTHEST_COPY, _CHANCE_SHARE = 0.6, 0.02
# Where nothing but the pictures suggests copies, they must be this near and this many.
_FARTHEST_RESAVED, _RESAVED_SHARE = 0.05, 0.2


@dataclass(frozen=True)
class Known:
    """Masks along some samples."""

    images: np.ndarray  # The very image was seen.
    lots: np.ndarray  # It or another of its sample or lot was.


def remember(
    samples: Samples, card: ModelCard, role: Literal["training", "validation"] = "training", test: Samples | None = None
) -> Seen:
    """`test` is the run's test split. Where it was packed from photos, later runs keep them as their test."""
    marks, tested = _Marks(samples, card), _stored(b"")
    if test and test.dataset.manifest:
        test_marks = _Marks(test, card)
        tested = test_marks.sources if len(test_marks.sources) else test_marks.pixels
    sketched = evenly_spaced(len(samples), MAX_SKETCHES)
    return Seen(
        role=role,
        pixels=np.unique(marks.pixels).tobytes(),
        sources=np.unique(marks.sources).tobytes(),
        samples=np.unique(marks.of_own_lots()).tobytes(),
        values_tell=card.task == "regression" and 2 * len(np.unique(samples.targets)) > samples.lot_count,
        making=marks.making,
        sketches=sketch(samples.subset(sketched)).tobytes(),
        sketched_files=marks.files[sketched].tobytes() if samples.dataset.names else b"",
        is_complete=len(sketched) == len(samples),
        tested=np.unique(tested).tobytes(),
    )


def recognise(history: Sequence[Seen], samples: Samples, card: ModelCard) -> Known:
    marks = _Marks(samples, card)
    images, by_name = np.zeros(len(samples), bool), np.zeros(len(samples), bool)
    for seen in history:
        images |= _same_images(seen, marks)
    for seen in history:
        by_name |= _same_samples(seen, marks, images)
    return Known(images, np.isin(samples.lots, samples.lots[images | by_name]))


def announce_left_out(known: Known, what: str) -> None:
    images, shots = np.count_nonzero(known.images), np.count_nonzero(known.lots & ~known.images)
    parts = [f"{images:,} images that were used in training"] * bool(images)
    parts += [f"{shots:,} further shots of samples that were used in training"] * bool(shots)
    if parts:
        logger.info("Left out of %s: %s.", what, ", and ".join(parts))


def earlier_split(history: Sequence[Seen]) -> Callable[[np.ndarray, int], str]:
    """For `pack`: where earlier runs had a photo, given as HWC pixels and the mark of its file, or "" if it is new.

    Their test photos stay the test, so that the scores can be compared.
    """
    splits = {
        "train": np.unique(_stored(b"".join(seen.pixels + seen.sources for seen in history))),
        "test": np.unique(_stored(b"".join(seen.tested for seen in history))),
    }

    def split_of(pixels: np.ndarray, source: int) -> str:
        marks = np.array([_digest(np.ascontiguousarray(pixels)), source], _MARK)
        return next((split for split, stored in splits.items() if _among(marks, stored).any()), "")

    return split_of


class _Marks:
    """The marks of some samples, each kind made when it is first needed."""

    def __init__(self, samples: Samples, card: ModelCard) -> None:
        self.samples, self.card, self.dataset = samples, card, samples.dataset

    @cached_property
    def pixels(self) -> np.ndarray:
        batches = (pixels.permute(0, 2, 3, 1).contiguous().numpy() for pixels in self.samples.pixel_batches())
        return np.fromiter((_digest(image) for batch in batches for image in batch), _MARK, len(self.samples))

    @cached_property
    def sources(self) -> np.ndarray:
        origins = self.dataset.origins
        return np.array(origins.digests, _MARK)[self.samples.records] if origins and origins.digests else _stored(b"")

    @cached_property
    def making(self) -> str:
        stored, manifest = self.dataset.records.stored_shapes, self.dataset.manifest
        way = (manifest.resize, manifest.encoding == "jpeg") if manifest else self.dataset.layout.form
        return repr((stored[0].tolist() if len(stored) == 1 else None, way, self.card.resize))

    @cached_property
    def labels(self) -> list[str]:
        """As text that is the same whether `50` is taken for a class or for a value."""
        if self.card.task == "regression":
            return [f"{value:.6g}" for value in self.samples.targets.tolist()]
        names = [name if (value := class_value(name)) is None else f"{value:.6g}" for name in self.card.classes]
        return [names[target] for target in self.samples.targets.tolist()]

    @cached_property
    def files(self) -> np.ndarray:
        if self.dataset.names is None:
            return _stored(b"")
        return _name_marks(map(less_suffix, self._own(self.dataset.names)), self.labels)

    def of_own_lots(self) -> np.ndarray:
        """A lot whose photos have several labels is known by its name alone."""
        samples = self.samples
        if samples.lot_names is None:
            return _stored(b"")
        firsts = np.unique(samples.lots, return_index=True)[1]
        is_mixed = samples.targets != samples.targets[firsts][np.unique(samples.lots, return_inverse=True)[1]]
        mixed = set(samples.lots[is_mixed].tolist())
        lots, files = self._own(samples.lot_names), self._own(self.dataset.names or ())
        rows = [at for at in firsts.tolist() if _last(lots[at]) != _last(files[at])]  # Else it is a lone photo.
        return _name_marks(
            (lots[at] for at in rows), ("" if samples.lots[at] in mixed else self.labels[at] for at in rows)
        )

    @cached_property
    def possible_lots(self) -> list[np.ndarray]:
        """One shot of each sample does not look like a series to `pack`, so the names are also read one by one."""
        namings = [self._own(self.samples.lot_names)] if self.samples.lot_names else []
        if not namings and self.dataset.names:
            stems = list(map(less_view, self._own(self.dataset.names)))
            namings = [less_shot(stems), [stem.rpartition("/")[0] for stem in stems]]
        return [_name_marks(names, labels) for names in namings for labels in (self.labels, [""] * len(names))]

    def _own(self, by_record: Sequence[str]) -> list[str]:
        return [by_record[record] for record in self.samples.records.tolist()]


def _same_images(seen: Seen, marks: _Marks) -> np.ndarray:
    found = _among(marks.pixels, _stored(seen.pixels))
    if seen.sources and len(marks.sources):  # The same files, packed in any way.
        found |= _among(marks.sources, _stored(seen.sources))
    elif seen.sketches and seen.making != marks.making:  # Records that were made in another way.
        found[~found] = copies_among(marks.samples.subset(~found), seen, _FARTHEST_COPY, _CHANCE_SHARE)
    if seen.sketches and len(marks.sources):  # Photos that a program saved again under other names.
        tested = _stored(seen.tested)
        rest = ~(found | _among(marks.sources, tested) | _among(marks.pixels, tested))
        found[rest] = copies_among(marks.samples.subset(rest), seen, _FARTHEST_RESAVED, _RESAVED_SHARE)
    files = _stored(seen.sketched_files)
    if len(files) and len(marks.files) and (suspects := ~found & np.isin(marks.files, files)).any():
        # A photo that was saved again, at another size or quality, still has its name.
        nearest, distance, _ = nearest_sketches(sketch(marks.samples.subset(suspects)), seen)
        found[suspects] = (files[nearest] == marks.files[suspects]) & (distance < _FARTHEST_COPY)
    return found


def _same_samples(seen: Seen, marks: _Marks, known_images: np.ndarray) -> np.ndarray:
    found = np.zeros(len(marks.samples), bool)
    for candidates in marks.possible_lots if seen.samples else ():
        found |= _among(candidates, _stored(seen.samples))
    if found.any() and not seen.values_tell:
        # Another picture under a training photo's own name shows that the numbering began again.
        namesakes = np.isin(marks.files, _stored(seen.sketched_files)) & ~known_images
        found &= ~np.isin(marks.samples.lots, marks.samples.lots[namesakes])
    return found


def _name_marks(names: Iterable[str], labels: Iterable[str]) -> np.ndarray:
    """Only a path's last part counts, so that moving a sample's folder changes nothing. S1 and s1 are one name."""
    texts = (f"{_last(name).casefold()}\0{label}" for name, label in zip(names, labels, strict=True))
    return np.fromiter((_digest(text.encode(errors="surrogateescape")) for text in texts), _MARK)


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _stored(marks: bytes) -> np.ndarray:
    return np.frombuffer(marks, _MARK)


def _among(marks: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(marks), bool)
    return ordered.take(np.searchsorted(ordered, marks), mode="clip") == marks
