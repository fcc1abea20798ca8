"""The `tfrecord` package as a reader for `compare`. It gets a process of its own, as it crashes beside TensorFlow."""

import io
import sys
from typing import Any

import numpy as np
from PIL import Image

from torchcorn.comparing.peers.channel import pixel_digest, serve

_LISTS = {"bytes": "bytes_list", "int64": "int64_list", "float32": "float_list"}


class TfrecordPeer:
    def read(self, files: list[str], layout: dict[str, Any], wanted: dict[str, int]) -> dict[str, Any]:
        """As TensorFlowPeer.read."""
        from tfrecord import example_pb2, reader

        count, found = 0, []
        for payload in (payload for path in files for payload in reader.tfrecord_iterator(path)):
            if str(count) in wanted:
                features = example_pb2.Example.FromString(bytes(payload)).features.feature
                keys = layout["image"], layout["label"]
                image, labels = (getattr(features[key], _LISTS[kind]).value for key, kind in keys)
                if layout["encoded"]:
                    image = Image.open(io.BytesIO(image[0])).convert("L" if wanted[str(count)] == 1 else "RGB")
                elif layout["image"][1] == "bytes":
                    image = np.frombuffer(image[0], layout["dtype"])
                labels = [each.decode() if isinstance(each, bytes) else each for each in labels]
                found.append([pixel_digest(np.array(image)), labels])
            count += 1
        return {"count": count, "records": found}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # `tfrecord` does without it, and starts a second sooner.
    serve(TfrecordPeer())
