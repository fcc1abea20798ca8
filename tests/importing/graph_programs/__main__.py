"""TensorFlow programs that know nothing of torchcorn. `FOLDER FIRST LAST` runs the random ones of those seeds, and
with seed 0 the named ones too.

Each leaves FOLDER/NAME/model.*, some a frozen.pb, and expected.npz: pixels, TensorFlow's outputs for pixels / 255,
and for those that train, every variable after one more update.
"""

import sys
from functools import partial
from pathlib import Path

import exact  # noqa: F401 (importing a file lists its programs)
import numpy as np
import refused  # noqa: F401
import tensorflow.compat.v1 as tf
import training
from parts import (
    CONFIG,
    LABELS,
    PIXELS,
    PROGRAMS,
)
from random_graphs import random_graph


def run(folder, build, freeze=False):
    """`build` gives the output; or that, an update, and perhaps feeds for prediction and for training."""
    folder.mkdir(parents=True)
    with tf.Graph().as_default() as graph:
        built = build()
        output, update, predicting, switched = (*(built if isinstance(built, tuple) else [built]), None, None, None)[:4]
        known = {"images": PIXELS / 255, "labels": LABELS, "values": LABELS * 2.5 + 1, "keep": 1.0, "training": False}
        feeds = {f"{op.name}:0": known[op.name] for op in graph.get_operations() if op.name in known}
        trains = feeds | ({"training:0": True} if "training:0" in feeds else {}) | (switched or {})
        with tf.Session(config=CONFIG) as session:
            session.run([tf.global_variables_initializer(), *tf.get_collection("starts")])
            for _ in range(2 * (update is not None)):
                session.run(update, trains)
            tf.train.Saver().save(session, str(folder / "model"))
            expected = {"pixels": PIXELS, "labels": LABELS, "outputs": session.run(output, feeds | (predicting or {}))}
            expected["outputs"] = np.hstack(expected["outputs"]) if isinstance(output, list) else expected["outputs"]
            if freeze:
                frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), [output.op.name])
                (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
            if update is not None:
                session.run(update, trains)
                expected |= session.run({f"next/{each.op.name}": each for each in tf.global_variables()})
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    root, first, last = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if first == 0:
        for name, build in PROGRAMS.items():
            run(root / name, build)
        training.fit_on_pictures(root / "fitted")
    for seed in range(first, last):
        run(root / str(seed), partial(random_graph, seed), freeze=seed % 3 == 1)
