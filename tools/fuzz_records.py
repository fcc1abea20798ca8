"""Coverage-guided fuzzing of the record parsers, on Linux or macOS. Needs `pip install atheris`.

    python tools/fuzz_records.py -max_total_time=90 -rss_limit_mb=2048

Anything but an InputError is a finding, and so is any disagreement between our locator and protobuf. An input's
first byte picks its use: as a whole file, or as the payload of records with sound checksums, to get past those.
Give the path of a saved finding to run it again.
"""

import gzip
import logging
import os
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["torchcorn"]):
    from torchcorn.errors import InputError
    from torchcorn.records.format.examples import kind_of, parse_example, read_examples
    from torchcorn.records.format.scanning import TAGS, find_features, read_numbers
    from torchcorn.records.inspection.summary import summarise
    from torchcorn.records.inspection.verify import verify
    from torchcorn.records.layouts.options import Options
    from torchcorn.records.photos import Resize
    from torchcorn.records.sources.locate import Group

from tests.records.making import encoded, example, framed, pictures

WHOLE_FILE, FIRST_PAYLOAD, LATER_PAYLOAD, IMAGE, LOCATOR = range(5)
IMAGE_PIXELS = pictures(1, (4, 4, 3))[0]
SOUND = {"label": 1, "image": IMAGE_PIXELS.tobytes(), "height": 4, "width": 4}
MAX_READ_VALUES = 10**7


def seeds() -> list[bytes]:
    files = [encoded(IMAGE_PIXELS, format) for format in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF")]
    changes = [
        {},
        {"label": [0, 1]},
        {"label": "dry"},
        {"label": 0.5},
        {"filename": "a.jpg"},
        {"height": 2, "width": 8},
        {"height": "4", "width": 4.0, "depth": 3},
        {"height": b"", "shape": np.int32([3, 4, 4]).tobytes()},
    ]
    changes += [
        {"image": image} for image in (*files[:2], IMAGE_PIXELS / 255, IMAGE_PIXELS, np.float32(range(48)).tobytes())
    ]
    payloads = [example(SOUND | change, packed) for change in changes for packed in (True, False)]
    return [
        *(bytes([WHOLE_FILE]) + compress(framed([SOUND] * 2)) for compress in (bytes, gzip.compress, zlib.compress)),
        *(bytes([use]) + payload for use in (FIRST_PAYLOAD, LATER_PAYLOAD, LOCATOR) for payload in payloads),
        *(bytes([IMAGE]) + file for file in files),
    ]


def compare_with_protobuf(payload: bytes) -> None:
    data = np.frombuffer(framed([payload]), np.uint8)
    features = parse_example(payload)
    for key, spans in find_features(data, np.array([12]), np.array([12 + len(payload)]), SOUND).items():
        found = {kind: read_numbers(data, spans, kind, 1) for kind in ("int64", "float32")}
        found["one-hot"] = read_numbers(data, spans, "int64", 2)
        if features is None:  # the locator does not look into features that nobody asked for
            continue
        if spans.tags[0] == TAGS["bytes"]:
            assert features[key] == [data[spans.starts[0] : spans.ends[0]].tobytes()]
        for numbers, sound in found.values():
            if sound[0]:
                assert kind_of(features[key]) == numbers.dtype.name
                assert np.array_equal(features[key], numbers[0], equal_nan=True)


def read_every_way(path: Path) -> None:
    verify(path)
    with suppress(InputError):
        list(read_examples(path))
    with suppress(InputError):
        _, records = summarise(Group(str(path), (path,)), Options(resize=Resize(4, 4)))
        if records and records.stored_shapes.astype(float).prod(axis=1).max() < MAX_READ_VALUES:
            for index in range(len(records)):
                records.read_one(index)
            _ = records.names, records.layout
            records.for_model(Resize(3, 3)).read_one(0)


def run_one(path: Path, data: bytes) -> None:
    use, content = data[0] % 5 if data else WHOLE_FILE, data[1:]
    if use == LOCATOR:
        return compare_with_protobuf(content)
    records = {FIRST_PAYLOAD: [content, content], LATER_PAYLOAD: [SOUND, content], IMAGE: [SOUND | {"image": content}]}
    path.write_bytes(content if use == WHOLE_FILE else framed(records[use]))
    return read_every_way(path)


def main() -> None:
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHCORN_CACHE"] = scratch
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds()):
            (corpus / str(number)).write_bytes(seed)
        inputs = [] if any(not argument.startswith("-") for argument in sys.argv[1:]) else [str(corpus)]
        atheris.Setup([*sys.argv, "-timeout=10", *inputs], lambda data: run_one(Path(scratch, "a.tfrecords"), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
