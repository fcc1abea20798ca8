"""TensorFlow's side of `compare`. Run as a script, by any Python from 3.7 on that has TensorFlow and NumPy."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow_graph as graphs
from channel import peak_memory, pixel_digest, serve
from tensorflow_layers import layer_outputs

_SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "momentum": "momentum_buffer", "rms": "square_avg", "mg": "grad_avg"}
_KINDS = {"bytes": "string", "int64": "int64", "float32": "float32"}
_DRAWS = 1_000_000


class TensorFlowPeer:
    session: Any = None

    def start(self, threads: int) -> dict[str, Any]:
        tf.disable_v2_behavior()
        self.config = tf.ConfigProto(intra_op_parallelism_threads=threads, device_count={"GPU": 0})
        return {"version": tf.__version__}

    def read(self, files: list[str], layout: dict[str, Any], wanted: dict[str, int]) -> dict[str, Any]:
        """Count the records, and give the label and a digest of the pixels of those whose numbers are `wanted`."""
        session = self._new_session()
        with session.graph.as_default():
            record, channels = tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [])
            keys = layout["image"], layout["label"]
            parsed = tf.parse_single_example(record, {key: tf.VarLenFeature(_KINDS[kind]) for key, kind in keys})
            image, label = (parsed[key].values for key, _ in keys)
            if layout["encoded"]:
                image = _decoded(image[0], channels)
            elif layout["image"][1] == "bytes":
                image = tf.decode_raw(image[0], layout["dtype"])
        count, found = 0, []
        for payload in (payload for path in files for payload in tf.python_io.tf_record_iterator(path)):
            if str(count) in wanted:
                labels = session.run(label, {record: payload}).tolist()
                try:
                    digest = pixel_digest(session.run(image, {record: payload, channels: wanted[str(count)]}))
                except tf.errors.InvalidArgumentError:
                    digest = None
                found.append([digest, [each.decode() if isinstance(each, bytes) else each for each in labels]])
            count += 1
        return {"count": count, "records": found}

    def draw(self, keeps: list[float]) -> dict[str, Any]:
        """The spread of TensorFlow's truncated normal of deviation 1, and the share that its dropout keeps."""
        session = self._new_session()
        with session.graph.as_default():
            tf.set_random_seed(0)
            kept = [tf.nn.dropout(tf.ones([_DRAWS]), keep_prob=keep) for keep in keeps]
            normal, masks = session.run([tf.truncated_normal([_DRAWS]), kept])
        shares = [float(np.mean(mask > 0)) for mask in masks]
        return {"count": _DRAWS, "std": float(normal.std()), "limit": float(np.abs(normal).max()), "kept": shares}

    def build(self, spec: dict[str, Any], weights: dict[str, np.ndarray], precision: str) -> dict[str, Any]:
        session, dtype = self._new_session(), tf.as_dtype(precision)
        with session.graph.as_default():
            starts = {key: tf.placeholder(dtype, value.shape) for key, value in weights.items()}
            self.variables = {key: tf.Variable(start) for key, start in starts.items()}
            step = tf.Variable(0, trainable=False)
            self.pixels = tf.placeholder(tf.uint8, [None, *spec["shape"]])
            self.targets = tf.placeholder(tf.float64, [None])
            self.choices = {name: tf.placeholder(dtype, [None, *shape]) for name, shape in spec["choices"].items()}
            self.masks = {each["name"]: tf.placeholder(tf.bool) for each in spec["layers"] if each["type"] == "dropout"}
            self.prepared = graphs.training_input(spec, self.pixels, self.choices, dtype)
            self.input = tf.placeholder(dtype, [None, *spec["crop"], spec["shape"][2]])
            self.last = spec["layers"][-1]["name"]
            self.layers, moves = layer_outputs(spec["layers"], self.input, self.variables, self.masks)
            trained = [self.variables[key] for key in spec["trained"]]
            data_loss = graphs.data_loss(spec, self.layers[self.last], self.targets)
            self.data_gradients = dict(zip(spec["trained"], tf.gradients(data_loss, trained)))  # noqa: B905
            self.loss = tf.add_n([data_loss, *graphs.penalties(spec, self.variables, trained)])
            averaged = {key: self.variables[key] for key in spec["averaged"]}
            self.averages, self.update_averages = graphs.make_averages(spec, averaged, step, dtype)
            optimizer, update = graphs.make_update(spec, self.loss, self.data_gradients, trained, step)
            self.update = tf.group(update, *(tf.assign(*move) for move in moves))
            self.slots = {
                f"{key}/{_SLOTS[slot]}": optimizer.get_slot(self.variables[key], slot)
                for key in spec["trained"]
                for slot in optimizer.get_slot_names()
            }
            scored = {**self.variables, **(self.averages if spec["scored"] == "ema" else {})}
            outputs, _ = layer_outputs(spec["layers"], graphs.test_input(spec, self.pixels, dtype), scored)
            self.predicted = outputs[self.last]
            if spec["task"] == "regression":
                self.predicted = self.predicted[:, 0] * spec["std"] + spec["mean"]
            session.run(tf.global_variables_initializer(), {starts[key]: weights[key] for key in weights})
        return {}

    def step(self, batch: dict[str, Any], watched: int = 0, with_slots: bool = False) -> dict[str, Any]:
        """One update. With `watched`, also each layer's output for that many images, and the variables afterwards."""
        feeds = self._feeds(batch)
        shown = self.layers if watched else {self.last: self.layers[self.last]}
        started = time.perf_counter()
        # In one call the average would race the optimizer. On TensorFlow 1 it nearly always wins, so it goes first.
        if self.update_averages is not None:
            self.session.run(self.update_averages)
        loss, layers, _ = self.session.run([self.loss, shown, self.update], feeds)
        reply = {"seconds": time.perf_counter() - started, "loss": float(loss)}
        if not watched:
            return {**reply, "outputs": layers[self.last]}
        state = {"weights": self.variables, "averages": self.averages, "slots": self.slots if with_slots else {}}
        outputs = {name: output[:watched] for name, output in layers.items()}
        return {**reply, "layers": outputs, **self.session.run(state)}

    def gradients(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Of the loss without its penalties. Nothing is updated."""
        return self.session.run(self.data_gradients, self._feeds(batch))

    def predict(self, pixels: np.ndarray) -> dict[str, Any]:
        return {"outputs": self.session.run(self.predicted, {self.pixels: pixels})}

    def memory(self) -> dict[str, Any]:
        return {"peak": peak_memory()}

    def _feeds(self, batch: dict[str, Any]) -> dict[Any, Any]:
        choices = {self.choices[name]: value for name, value in batch["choices"].items()}
        images = self.session.run(self.prepared, {self.pixels: batch["pixels"], **choices})
        masks = {self.masks[name.partition(".")[0]]: mask for name, mask in batch["masks"].items()}
        return {**masks, self.input: images, self.targets: batch["targets"]}

    def _new_session(self) -> Any:
        if self.session is not None:
            self.session.close()
        self.session = tf.Session(graph=tf.Graph(), config=self.config)
        return self.session


def _decoded(image: Any, channels: Any) -> Any:
    def decode(count: int) -> Any:
        # TensorFlow's default for JPEG is a faster, rougher transform, which moves pixels by a few levels.
        return tf.cond(
            tf.image.is_jpeg(image),
            lambda: tf.image.decode_jpeg(image, count, dct_method="INTEGER_ACCURATE"),
            lambda: tf.image.decode_image(image, count),
        )

    return tf.cond(tf.equal(channels, 1), lambda: decode(1), lambda: decode(3))


if __name__ == "__main__":
    serve(TensorFlowPeer())
