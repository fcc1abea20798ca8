"""Small models in every form, saved by real TensorFlow and Keras. Beside each, NAME.npz holds their own outputs.

python saved_forms.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(4, 12, 12, 3), dtype=np.uint8)
FED, LABELS = IMAGES.astype(np.float32), np.array([0, 1, 2, 1])


def blocks(k):
    """A relative of each of keras.applications: residual, inverted, excited, separable, dense and branching."""
    layers, image = k.layers, k.Input((12, 12, 3))
    x = layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])(layers.Rescaling(1 / 255)(image))
    x = layers.Conv2D(4, 3, 2, use_bias=False, name="stem")(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.ReLU(6.0)(layers.BatchNormalization(momentum=0.95, name="norm")(x))
    y = layers.DepthwiseConv2D(3, padding="same", activation="swish")(x)
    gate = layers.Conv2D(4, 1)(layers.Reshape((1, 1, 4))(layers.GlobalAveragePooling2D()(y)))
    y = layers.Multiply()([y, layers.ReLU(6.0)(gate + 3.0) * (1 / 6)])
    x = layers.Add()([x, layers.Dropout(0.1, noise_shape=(None, 1, 1, 1))(y)])
    y = layers.BatchNormalization(scale=False)(layers.SeparableConv2D(3, (1, 3), padding="same")(x))
    x = layers.Concatenate()([layers.AveragePooling2D(3, 1, "same")(x), y])
    x = layers.Dropout(0.25, name="drop")(layers.Flatten()(layers.MaxPooling2D(3, 2, "same")(x)))
    model = k.Model(image, layers.Dense(3, "softmax", kernel_regularizer=k.regularizers.L2(0.01), name="head")(x))
    model.compile(k.optimizers.SGD(0.02, momentum=0.9), "sparse_categorical_crossentropy")
    return model


def transfer(k):
    """The tutorial's shape: augmentation, ResNet's preprocessing, and a nested base that is partly frozen."""
    layers = k.layers
    base = k.Sequential([k.Input((12, 12, 3)), layers.Conv2D(3, 3), layers.BatchNormalization()], name="early")
    inner = k.Input((12, 12, 3))
    x = layers.BatchNormalization()(layers.Conv2D(3, 3, activation="relu", name="late")(base(inner)))
    base = k.Model(inner, x, name="base")
    base.get_layer("early").trainable = False
    augment = k.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)], name="augment")
    image = k.Input((12, 12, 3))
    x = base(k.applications.resnet.preprocess_input(augment(image)) / 64, training=False)
    model = k.Model(image, layers.Dense(3)(layers.GlobalMaxPooling2D()(x)))
    model.compile(k.optimizers.Adam(1e-4), k.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1))
    return model


def shared(k):
    layers, image = k.layers, k.Input((12, 12, 3))
    twice = layers.Conv2D(3, 3, padding="same", activation="tanh")
    inner = k.Input((12, 12, 3))
    tower = k.Model(inner, layers.Conv2D(3, 1)(twice(inner) if k is keras else inner))  # Keras 2 would save it wrongly.
    x = twice(twice(layers.Rescaling(1 / 127.5, -1)(image)))
    x = layers.Subtract()([tower(x), tower(layers.Activation("relu")(x))])
    return k.Model(image, layers.Dense(3)(layers.Flatten()(layers.Conv2D(3, 1)(x))))


def assorted(k):
    layers = k.layers
    return k.Sequential(
        [
            k.Input((12, 12, 3)),
            *(layers.CenterCrop(11, 10), layers.Resizing(14, 16), layers.Normalization(), layers.Rescaling(1 / 255)),
            layers.Conv2D(6, 3, dilation_rate=2, groups=3, activation="hard_sigmoid"),
            *(layers.Cropping2D(((1, 0), (2, 1))), layers.GaussianNoise(0.1), layers.SpatialDropout2D(0.2)),
            *(layers.DepthwiseConv2D(2, depth_multiplier=2), layers.PReLU(shared_axes=[1, 2])),
            *(layers.LayerNormalization(), layers.Dense(4, "gelu"), layers.Permute((2, 1, 3)), layers.LeakyReLU(0.1)),
            *(layers.UpSampling2D(2), layers.Flatten(), layers.Dense(5), layers.BatchNormalization(center=False)),
            *(layers.ELU(0.5), layers.Dense(3), layers.Softmax()),
        ]
    )


def channels_first(k):
    layers, first = k.layers, {"data_format": "channels_first"}
    stack = [layers.Permute((3, 1, 2)), layers.ZeroPadding2D((1, 2), **first), layers.Conv2D(4, 3, (2, 1), **first)]
    stack += [layers.BatchNormalization(axis=1), layers.MaxPooling2D(**first), layers.Flatten(**first)]
    return k.Sequential([k.Input((12, 12, 3)), *stack, layers.Dense(3)])


def stepped(k):
    layers = k.layers
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3, use_bias=False, kernel_regularizer=k.regularizers.L2(0.1))]
    stack += [layers.BatchNormalization(momentum=0.6), layers.ReLU(), layers.Conv2D(3, 3, trainable=False)]
    stack += [layers.BatchNormalization(trainable=False), layers.Flatten(), layers.Dense(5, use_bias=False)]
    stack += [layers.BatchNormalization(momentum=0.7), layers.Dense(3, "softmax")]
    model = k.Sequential([k.Input((12, 12, 3)), *stack])
    optimizer = k.optimizers.Adam(0.01) if k is keras else k.optimizers.SGD(0.05, momentum=0.9, nesterov=True)
    model.compile(optimizer, "sparse_categorical_crossentropy", run_eagerly=True)
    return model


def coded(k):
    layers = k.layers
    scale = layers.Lambda(lambda x: x / 255, name="scale")
    return k.Sequential([k.Input((12, 12, 3)), scale, layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(3)])


def record(path, outputs):
    np.savez(f"{path}.npz", images=IMAGES, outputs=np.asarray(outputs))


def save_keras(folder):
    for version, k in (("keras3", keras), ("keras2", tf_keras)):
        for build in (blocks, transfer, shared, assorted, stepped, *[channels_first] * (k is keras), coded):
            model, path = build(k), folder / f"{version}-{build.__name__}"
            for weight in model.weights:
                if "count" not in weight.name:
                    values = RANDOM.normal(0, 0.3, weight.shape).astype(np.float32)
                    weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
            for layer in model.layers:
                if type(layer).__name__ == "Normalization":
                    layer.finalize_state()
            record(path, model(FED, training=False))
            model.save(f"{path}.h5")
            if (k, build) != (tf_keras, transfer):  # It cannot write x[..., ::-1] into an archive.
                model.save(f"{path}.keras")
            if build is stepped:
                model.train_on_batch(FED, LABELS)
                np.savez(f"{path}-after.npz", images=IMAGES, labels=LABELS, outputs=model(FED, training=False))
            if build is blocks:
                (model.export if k is keras else model.save)(str(path))
    model.save_weights(folder / "weights-only.h5")


class Module(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(RANDOM.normal(0, 0.1, (432, 3)), dtype=tf.float32)
        self.bias, self.is_training = tf.constant([1.0, 2.0, 3.0]), tf.Variable(False)

    @tf.function
    def product(self, x):
        return tf.reshape(x, (-1, 432)) / 255 @ self.kernel + self.bias

    @tf.function(input_signature=[tf.TensorSpec((None, 12, 12, 3))])
    def __call__(self, x):
        return self.product(tf.cond(self.is_training, lambda: x * 2, lambda: x - 1))


def save_modules(folder):
    module = Module()
    tf.saved_model.save(module, str(folder / "module-signed"), signatures=module.__call__)
    module.other = module.product  # With two functions, TensorFlow makes no signature of its own.
    tf.saved_model.save(module, str(folder / "module-unsigned"), signatures={})
    graph = convert_variables_to_constants_v2(module.product.get_concrete_function(tf.TensorSpec((None, 12, 12, 3))))
    for name, as_text in (("frozen.pb", False), ("frozen.pbtxt", True)):
        tf.io.write_graph(graph.graph, str(folder), name, as_text=as_text)
    for name in ("module-signed", "module-unsigned"):
        record(folder / name, module(FED))
    record(folder / "frozen", module.product(FED))


def save_checkpoints(folder):
    savers = {
        "single-file": lambda _: v1.train.Saver(write_version=1),
        "single-file-shards": lambda _: v1.train.Saver(write_version=1, sharded=True),
        "partitioned": lambda _: v1.train.Saver(sharded=True),
        "swapped": lambda biases: v1.train.Saver({"kernel": v1.global_variables()[0], "a": biases[1], "b": biases[0]}),
        "bfloat16": lambda _: v1.train.Saver(),
        "float16": lambda _: v1.train.Saver(),
        "savedmodel1": None,
    }
    for name, make_saver in savers.items():
        with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            x, dtype = v1.placeholder(tf.float32, (None, 12, 12, 3), "x"), name if "16" in name else "float32"
            parts = v1.fixed_size_partitioner(3) if name.startswith(("single", "partitioned")) else None
            start = v1.constant_initializer(RANDOM.normal(0, 0.1, (432, 3)) if parts is None else 0)
            kernel = v1.get_variable("kernel", (432, 3), dtype, start, partitioner=parts, use_resource=False)
            with tf.device("/cpu:1"):
                biases = [v1.Variable(RANDOM.normal(0, 1, 3), name=each, dtype=tf.float32) for each in "ab"]
            y = tf.nn.relu(tf.reshape(x / 255, (-1, 432)) @ tf.cast(kernel, tf.float32) + biases[0]) + biases[1]
            session.run(v1.global_variables_initializer())
            for part in kernel if parts else ():
                part.load(RANDOM.normal(0, 0.1, part.shape))
            values = dict(zip("ab", session.run(biases), strict=True))
            values["kernel"] = session.run(tf.cast(kernel, tf.float32))
            np.savez(folder / f"{name}.npz", images=IMAGES, outputs=session.run(y, {x: FED}), **values)
            if make_saver:
                (folder / name).mkdir()
                make_saver(biases).save(session, str(folder / name / "model"))
            else:
                v1.saved_model.simple_save(session, str(folder / name), {"x": x}, {"y": y})


def save_pipeline(folder):
    def parse(record):
        features = {"image": tf.io.FixedLenFeature([], tf.string), "sparse": tf.io.VarLenFeature(tf.int64)}
        return tf.cast(tf.io.decode_raw(tf.io.parse_single_example(record, features)["image"], tf.uint8), "float32")

    with tf.Graph().as_default():
        v1.data.make_one_shot_iterator(v1.data.TFRecordDataset("absent").map(parse)).get_next()
        v1.train.export_meta_graph(str(folder / "pipeline.meta"))


if __name__ == "__main__":
    for job in (save_keras, save_modules, save_checkpoints, save_pipeline):
        job(Path(sys.argv[1]))
