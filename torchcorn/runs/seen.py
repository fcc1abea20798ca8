"""What a model has seen, as it is stored. `data/recognition.py` makes and reads these marks."""

from typing import Literal

from msgspec import Struct


class Seen(Struct, frozen=True, kw_only=True):
    """The images that one run trained or validated on. It holds no name and no picture.

    A mark is the first 8 bytes of a SHA-256, read as a little-endian number.
    """

    role: Literal["training", "validation"] = "training"
    pixels: bytes = b""  # Sorted marks of each image, as the model took it.
    sources: bytes = b""  # Sorted marks of the files that they were packed from, where known.
    samples: bytes = b""  # Sorted marks of each sample's name and label.
    values_tell: bool = False  # Most samples have a value of their own, so a name and a value identify one.
    making: str = ""  # How the pixels were made. Made otherwise, the same photo has another mark.
    sketches: bytes = b""  # 32 signed bytes for each of some images, which change little when it is resized.
    sketched_files: bytes = b""  # Marks of those images' names and labels, in the same order.
    is_complete: bool = True  # Whether every image has a sketch.
    tested: bytes = b""  # Sorted marks of the photos in the run's test split. It has not seen these.


# Stands for a run of version 0.1.0, which stored none of this, where its training records are gone.
UNKNOWN = Seen(making="unknown")
