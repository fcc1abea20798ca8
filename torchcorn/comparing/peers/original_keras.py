"""A Keras file in real Keras, which builds its layers and loads its weights. This file also runs under Python 3.7."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import tensorflow as tf


class _Finished(BaseException):
    """All that was wanted has been computed. Keras lets only this kind through unchanged."""


class OriginalKeras:
    def __init__(self, path: str, is_keras3: bool, places: dict[str, Any], start: Any, before: list[Any]) -> None:
        keras = import_module("tf_keras") if not is_keras3 and find_spec("tf_keras") else tf.keras
        self.version = getattr(keras, "__version__", "")
        self.model = keras.models.load_model(path, custom_objects={"StandIn": _stand_in(keras)}, compile=False)
        self.held: dict[str, np.ndarray] = {}
        self.wanted: list[str] = []
        self.is_cut = start is not None
        for names in before:
            self._replace(names, lambda first, *_, **__: first)
        if start is not None:
            self._replace(start, lambda *_, **__: tf.constant(self.images))
        for name, (names, is_before_activation, call) in places.items():
            layer = self._layer(names)
            self._watch(name, layer, "activation" if is_before_activation else "call", call)
        self.places = places

    def run(self, images: np.ndarray, wanted: list[str]) -> dict[str, np.ndarray]:
        self.images, self.held, self.calls = images.astype("float32"), {}, {}  # type: ignore[var-annotated]
        self.wanted = [name for name in wanted if name in self.places]
        # Where the import starts later, the model's own input only sets it going.
        given = (
            np.zeros([len(images), *(size or 1 for size in self.model.input_shape[1:])], "float32")
            if self.is_cut
            else self.images
        )
        with suppress(_Finished):
            self.model(tf.constant(given), training=False)
        return self.held

    def _layer(self, names: list[str]) -> Any:
        layer = self.model
        for name in names:
            layer = next(inner for inner in getattr(layer, "operations", None) or layer.layers if inner.name == name)
        return layer

    def _replace(self, names: list[str], function: Any) -> None:
        layer = self._layer(names)
        layer.call, layer.input_spec = function, None

    def _watch(self, name: str, layer: Any, attribute: str, call: int) -> None:
        function = getattr(layer, attribute)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            self.calls[name] = self.calls.get(name, -1) + 1
            if name in self.wanted and self.calls[name] == call:
                self.held[name] = np.asarray(arguments[0] if attribute == "activation" else result)
                if len(self.held) == len(self.wanted):
                    raise _Finished
            return result

        object.__setattr__(layer, attribute, watched)


def _stand_in(keras: Any) -> type:
    class StandIn(keras.layers.Layer):
        """Takes the place of a layer that was not imported, such as a Lambda."""

        def __init__(self, shape: list[int] | None, **settings: Any) -> None:
            super().__init__(**settings)
            self.made = shape and tuple(shape)

        def call(self, inputs: Any) -> Any:
            return tf.zeros([tf.shape(inputs)[0], *self.made]) if self.made else inputs

    return StandIn
