"""Saves networks of keras.applications in each form, with random weights and TensorFlow's own outputs.

python keras_applications.py FOLDER [NAME...]
"""

import sys
from pathlib import Path

import numpy as np

SIZES = {
    "ResNet50": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "InceptionV3": 107,
    "DenseNet121": 64,
    "Xception": 71,
    "EfficientNetB0": 64,
}
FORMS = {
    "keras3": "keras3.keras",
    "keras3-h5": "keras3.h5",
    "keras3-savedmodel": "keras3-savedmodel",
    "keras2": "keras2.keras",
    "keras2-h5": "keras2.h5",
    "keras2-savedmodel": "keras2-savedmodel",
    "frozen": "frozen.pb",
    "saver": "saver/model",
}


def pictures(count, size, random):
    """Blocks of colour under noise, so that pictures differ at every scale."""
    blocks = random.uniform(0, 255, (count, 4, 4, 3)).repeat(size // 4 + 1, 1).repeat(size // 4 + 1, 2)
    return (blocks[:, :size, :size] + random.normal(0, 30, (count, size, size, 3))).clip(0, 255).astype(np.uint8)


def build(keras, name):
    return getattr(keras.applications, name)(weights=None, input_shape=(SIZES[name], SIZES[name], 3), classes=10)


def settle(model, images, random):
    """Random scales and shifts, and the statistics that a batch really has, so that no signal dies or explodes."""
    norms = [layer for layer in model.layers if type(layer).__name__ == "BatchNormalization"]
    for weight in model.trainable_weights:
        if len(weight.shape) == 1:
            centre = 0.6 if "gamma" in weight.name else 0.2
            weight.assign(random.normal(centre, 0.1, weight.shape).astype(np.float32))
    kept = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = 0.0
    model(images, training=True)
    for layer, momentum in zip(norms, kept, strict=True):
        layer.momentum = momentum


def save(folder, name):
    import keras
    import tensorflow as tf
    import tf_keras
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    random, size = np.random.default_rng(0), SIZES[name]
    low, high = (0, 255) if name.startswith(("MobileNetV3", "EfficientNet")) else (-1, 1)
    images = pictures(24, size, random)
    fed = images.astype(np.float32) * np.float32((high - low) / 255) + low
    folder.mkdir(parents=True, exist_ok=True)
    for version, library in (("keras3", keras), ("keras2", tf_keras)):
        library.backend.clear_session()
        library.utils.set_random_seed(0)
        model = build(library, name)
        settle(model, fed, random)
        outputs = np.asarray(model(fed[:4], training=False))
        np.savez(folder / f"{version}.npz", images=images[:4], fed=fed[:4], outputs=outputs, pixel_range=(low, high))
        model.save(folder / f"{version}.keras")
        model.save(folder / f"{version}.h5")
        (model.export if library is keras else model.save)(str(folder / f"{version}-savedmodel"))
    traced = tf.function(lambda x: model(x, training=False)).get_concrete_function(tf.TensorSpec((None, size, size, 3)))
    (folder / "frozen.pb").write_bytes(
        convert_variables_to_constants_v2(traced).graph.as_graph_def().SerializeToString()
    )
    weights = model.get_weights()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        build(tf_keras, name).set_weights(weights)
        tf.compat.v1.train.Saver().save(session, str(folder / FORMS["saver"]))


if __name__ == "__main__":
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    for name in sys.argv[2:] or SIZES:
        save(Path(sys.argv[1], name), name)
        print("Saved", name, flush=True)
