"""The original model's side of `compare RUN`. Run as a script, by any Python from 3.7 on that has TensorFlow."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from channel import serve
from original_graph import OriginalGraph
from original_keras import OriginalKeras


def _explained(method: Any) -> Any:
    """A model that TensorFlow rejects is the user's to hear of, in TensorFlow's words."""

    def attempt(peer: Any, **arguments: Any) -> dict[str, Any]:
        try:
            return method(peer, **arguments)
        except Exception as error:
            words = " ".join(str(error).split())
            lacks_keras2 = arguments.get("is_keras3") is False and not find_spec("tf_keras")
            hint = " It is a Keras 2 file, which may need: pip install tf_keras." * lacks_keras2
            return {"refusal": f"TensorFlow cannot run the original ({type(error).__name__}: {words[:600]}).{hint}"}

    return attempt


class OriginalPeer:
    model: OriginalGraph | OriginalKeras

    def start(self, threads: int) -> dict[str, Any]:
        self.config = tf.ConfigProto(intra_op_parallelism_threads=threads, device_count={"GPU": 0})
        self.config.graph_options.rewrite_options.disable_meta_optimizer = True  # It may fuse a wanted tensor away.
        tf.config.experimental.set_visible_devices([], "GPU")
        return {"version": tf.__version__}

    @_explained
    def open_graph(self, **plan: Any) -> dict[str, Any]:
        self.model = OriginalGraph(self.config, **plan)
        return {"precision": self.model.precision}

    @_explained
    def open_keras(self, **plan: Any) -> dict[str, Any]:
        self.model = OriginalKeras(**plan)
        return {"keras": self.model.version, "precision": "float32"}

    @_explained
    def run(self, images: np.ndarray, wanted: list[str]) -> dict[str, Any]:
        """Those of the wanted tensors that the model can give."""
        return {
            "tensors": {name: np.asarray(value, np.float32) for name, value in self.model.run(images, wanted).items()}
        }


if __name__ == "__main__":
    serve(OriginalPeer())
