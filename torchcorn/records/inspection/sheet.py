"""A contact sheet: the quickest way to see that shape, type and labels were read as meant."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from torchcorn.atomic import atomic_path
from torchcorn.records.layouts.images import ImageRecords
from torchcorn.records.layouts.options import LayoutError

_COLUMNS = 8
_ROWS = 5  # for each set of records
_CELL = 128
_GAP = 8
_LINE = 16


def write_sheet(sets: Sequence[tuple[str, ImageRecords]], target: Path) -> None:
    """Draw some images of each titled set, with their record numbers and labels, to a PNG file."""
    blocks = [_block(title, records) for title, records in sets]
    sheet = Image.new("RGB", (blocks[0].width, sum(block.height for block in blocks)))
    top = 0
    for block in blocks:
        sheet.paste(block, (0, top))
        top += block.height
    with atomic_path(target) as partial:
        sheet.save(partial, "PNG")


def _block(title: str, records: ImageRecords) -> Image.Image:
    indices = _chosen(records)
    step_x, step_y = _CELL + _GAP, _CELL + 2 * _LINE + _GAP
    rows = -(-len(indices) // _COLUMNS)
    block = Image.new("RGB", (_COLUMNS * step_x + _GAP, rows * step_y + _LINE + 2 * _GAP), "white")
    draw, font = ImageDraw.Draw(block), ImageFont.load_default(12)

    def write(text: str, left: int, top: int, width: int, colour: str = "black") -> None:
        # Pillow's own font has few glyphs beyond ASCII, so other characters are spelled out.
        text = ascii(text[-200:])[1:-1]
        while draw.textlength(text, font) > width:
            text = text[:-3] + ".."
        draw.text((left, top), text, colour, font)

    write(title[-150:], _GAP, _GAP, block.width - 2 * _GAP)
    for position, index in enumerate(indices):
        left, top = _GAP + position % _COLUMNS * step_x, 2 * _GAP + _LINE + position // _COLUMNS * step_y
        block.paste(_picture(records, index), (left, top))
        write(_caption(records, index), left, top + _CELL + 1, _CELL)
        write(f"record {index:,}", left, top + _CELL + _LINE, _CELL, "grey")
    return block


def _chosen(records: ImageRecords) -> list[int]:
    """Records spread over the labels, and over the records of each label."""
    room, labels = _COLUMNS * _ROWS, records.labels
    if labels is None or len(labels) <= room:
        return records.shards.spread(room).tolist()
    order = np.argsort(labels, stable=True)
    _, firsts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    shown = np.linspace(0, len(firsts) - 1, min(room, len(firsts))).astype(int)
    each = room // len(shown)
    return [
        int(order[first + int(step)])
        for first, count in zip(firsts[shown], counts[shown], strict=True)
        for step in np.linspace(0, count - 1, min(each, count))
    ]


def _picture(records: ImageRecords, index: int) -> Image.Image:
    pixels = records.read_one(index)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        try:
            black, white = records.pixel_range
        except LayoutError:
            black, white = float(values.min()), float(values.max())
        pixels = np.rint((values - black) * 255 / (white - black or 1)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(pixels).convert("RGB")
    scale = _CELL / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    picture = picture.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)
    return ImageOps.pad(picture, (_CELL, _CELL), color="gainsboro")


def _caption(records: ImageRecords, index: int) -> str:
    if records.labels is None:
        return "no label"
    label = records.labels.item(index)
    if isinstance(label, float):
        return f"{label:.6g}"
    return (
        f"{label}: {records.classes[label]}"
        if 0 <= label < len(records.classes or ()) and records.classes
        else str(label)
    )
