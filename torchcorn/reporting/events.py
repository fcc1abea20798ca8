"""TensorBoard's view of metrics.jsonl.

An event file is a TFRecord file, so we frame TensorBoard's messages ourselves: its own writer imports
TensorFlow wherever that is installed, which costs seconds and memory.
"""

import importlib.util
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from torchcorn.atomic import naming_failed_writes
from torchcorn.model.parts import Call
from torchcorn.records.format.writing import frame_record
from torchcorn.reporting.pictures import png_bytes
from torchcorn.runs.metrics import Row

_SCALARS = ("loss", "learning_rate", "images_per_second", "accuracy", "mae", "rmse", "r2", "bias")


def tensorboard_installed() -> bool:
    """A bare folder of that name, such as a run's own, is found too, but has no origin."""
    spec = importlib.util.find_spec("tensorboard")
    return bool(spec and spec.origin and spec.submodule_search_locations)


class EventWriter:
    """One event file that holds `earlier` and each row after it. It replaces ours before it, so no step repeats."""

    def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._event: Any = Event
        self._folder = folder
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.torchcorn"):
            with suppress(PermissionError):  # On Windows, while TensorBoard has it open.
                old.unlink()
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.torchcorn").open("wb")
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to drop what it has read of this run.
        self._write(step=0, session_log={"status": "START"})
        for row in earlier:
            self.add(row)

    def add(self, row: Row) -> None:
        values = [
            {"tag": f"{row['split']}/{key}", "simple_value": row[key]} for key in _SCALARS if row.get(key) is not None
        ]
        self._write(row.get("time"), step=row["step"], summary={"value": values})

    def describe(self, calls: Sequence[Call], pixels: Tensor) -> None:
        """Add the network's graph, and a strip of training inputs (NCHW, 0 to 255) as augmentation leaves them."""
        from tensorboard.compat.proto.graph_pb2 import GraphDef

        graph: Any = GraphDef()
        graph.node.add(name="images", op="Input")
        for call in {call.name: call for call in calls}.values():
            sources = [source.replace(".", "/") for source in call.sources or [graph.node[-1].name]]
            node = graph.node.add(name=call.name.replace(".", "/"), op=type(call.part).__name__, input=sources)
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in (-1, *call.shape)])
        self._write(graph_def=graph.SerializeToString())
        strip = pixels.permute(1, 2, 0, 3).flatten(2)
        image = {"height": strip.shape[1], "width": strip.shape[2], "encoded_image_string": png_bytes(strip)}
        self._write(step=0, summary={"value": [{"tag": "inputs", "image": image}]})

    def close(self) -> None:
        with naming_failed_writes(self._folder):
            self._file.close()

    def _write(self, wall_time: float | None = None, **content: Any) -> None:
        event = self._event(wall_time=wall_time or time.time(), **content)
        with naming_failed_writes(self._folder):
            self._file.write(frame_record(event.SerializeToString()))
            self._file.flush()
