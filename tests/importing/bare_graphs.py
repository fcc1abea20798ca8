"""`MODELS FOLDER`: random weights for each bare graph in MODELS/index.json, and TensorFlow's outputs on them."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

tf.logging.set_verbosity(tf.logging.ERROR)
tf.disable_v2_behavior()


def on_moving_averages(meta):
    """Put fused batch norms that were saved in training mode on the averages beside their offset."""
    for node in meta.graph_def.node:
        if node.op == "FusedBatchNorm" and node.attr["is_training"].b:
            scope = node.input[2].removesuffix("/beta/read")
            node.input[3:5] = [f"{scope}/moving_mean/read", f"{scope}/moving_variance/read"]
            node.attr["is_training"].b = False


def random_value(variable, random):
    name, shape = variable.op.name, variable.shape.as_list()
    if not shape:
        return np.zeros((), variable.dtype.base_dtype.as_numpy_dtype) + 0.5 * variable.dtype.is_floating
    if len(shape) > 1:
        fan_in = np.prod(shape[:2] if "depthwise" in name else shape[:-1])
        return random.uniform(-1.7, 1.7, shape) / fan_in**0.5
    return (
        random.uniform(0.5, 1.5, shape) if "variance" in name or "gamma" in name else random.uniform(-0.2, 0.2, shape)
    )


def run(source, stated, folder):
    random, meta = np.random.RandomState(0), tf.MetaGraphDef.FromString(source.read_bytes())
    folder.mkdir(parents=True)
    on_moving_averages(meta)
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.train.import_meta_graph(meta, clear_devices=True)
        for variable in tf.global_variables():
            variable.load(random_value(variable, random), session)
        tf.train.Saver().save(session, str(folder / "model"), write_meta_graph=False)
        fed = graph.get_tensor_by_name(stated["input"])
        count, *sizes = fed.shape.as_list()
        pixels = random.randint(0, 256, (count or 2, *stated["image_shape"])).astype(np.uint8)
        planes = pixels.transpose(0, 3, 1, 2) if sizes == [3072] else pixels  # CIFAR-10's own order.
        feeds = {f"{name}:0": value for name, value in stated.get("feeds", {}).items()}
        outputs = session.run(stated.get("logits", stated["output"]), {fed: planes.reshape(-1, *sizes) / 255, **feeds})
    (folder / "model.meta").write_bytes(source.read_bytes())
    np.savez(folder / "reference.npz", pixels=pixels[:2], outputs=outputs[:2])


if __name__ == "__main__":
    models, root = map(Path, sys.argv[1:])
    for name, stated in json.loads((models / "index.json").read_text()).items():
        if name.startswith("graph-"):
            run(models / stated["path"], stated, root / name)
