"""How the bytes of records become pixels: decided once, from the training records, and stored with the model."""

from typing import Literal

import msgspec

Shape = tuple[int, int, int]  # height, width, channels
ChannelOrder = Literal["rgb", "bgr"]
Form = Literal["packed", "encoded", "raw"]  # written by `pack`; JPEG, PNG and the like; bytes or lists of pixels


class Layout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It answers for later records what they leave open, so nothing is guessed twice. None is "not known".

    Size and EXIF rotation are not here: the model's `Resize` rules them, for records and photos alike.
    """

    form: Form | None = None
    image_key: str | None = None
    label_key: str | None = None
    dtype: str | None = None
    shape: Shape | None = None  # of raw pixels, if all have the same
    planar: bool = False  # raw pixels lie one channel after another
    ignores_size_fields: bool = False  # the user gave `shape`, though the records have size fields
    pixel_range: tuple[float, float] | None = None
    channel_order: ChannelOrder = "rgb"
    # Models of version 0.1.0 saw images of one size as stored: not resized, not turned, and uint8 not rescaled.
    as_stored: bool = False

    def for_form(self, form: Form) -> "Layout":
        """What holds for records of this form. A JPEG and a packed record state their own type and colours."""
        if form == self.form or (form == "raw" and self.form != "encoded"):
            return self
        return Layout(as_stored=self.as_stored)
