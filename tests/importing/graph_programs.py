"""TensorFlow programs that know nothing of torchcorn. `FOLDER FIRST LAST` runs the random ones of those seeds, and
with seed 0 the named ones too.

Each leaves FOLDER/NAME/model.*, some a frozen.pb, and expected.npz: pixels, TensorFlow's outputs for pixels / 255,
and for those that train, every variable after one more update.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

tf.logging.set_verbosity(tf.logging.ERROR)
tf.disable_v2_behavior()
PIXELS = np.random.RandomState(0).randint(0, 256, (6, 12, 12, 3)).astype(np.uint8)
LABELS = np.array([2, 0, 1, 1, 2, 0])
RANDOM = np.random.RandomState(1)
CONFIG = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=2)
CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def variable(*shape, low=-0.4, high=0.4, **options):
    return tf.Variable(RANDOM.uniform(low, high, shape).astype(np.float32), **options)


def size(x, axis=-1):
    return x.shape.as_list()[axis]


def images(batch=None):
    return tf.placeholder(tf.float32, [batch, 12, 12, 3], "images")


def conv(x, channels=4, kernel=3, stride=1, padding="SAME", **options):
    return tf.nn.conv2d(x, variable(kernel, kernel, size(x), channels), [1, stride, stride, 1], padding, **options)


def dense(x, units=3):
    count = x.shape[1:].num_elements()
    weights = variable(count, units, low=-2 / count**0.5, high=2 / count**0.5)
    return tf.matmul(tf.reshape(x, [-1, count]), weights) + variable(units)


def norm_variables(x):
    scale, offset = variable(size(x), low=0.5, high=1.5), variable(size(x))
    return scale, offset, variable(size(x), trainable=False), variable(size(x), low=0.5, high=2, trainable=False)


def fused_norm(x, training):
    scale, offset, mean, variance = norm_variables(x)

    def on_batch():
        y, batch_mean, batch_variance = tf.nn.fused_batch_norm(x, scale, offset)
        pairs = ((mean, batch_mean), (variance, batch_variance))
        with tf.control_dependencies([tf.assign_sub(old, (old - new) * 0.2) for old, new in pairs]):
            return tf.identity(y)

    def on_averages():
        return tf.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]

    if isinstance(training, bool):
        return on_batch() if training else on_averages()
    return tf.cond(training, on_batch, on_averages)


def written_norm(x, training):
    scale, offset, mean, variance = norm_variables(x)
    moments = tf.nn.moments(x, list(range(len(x.shape) - 1)))

    def updated():
        pairs = zip((mean, variance), moments, strict=True)
        with tf.control_dependencies([tf.assign(old, old * 0.7 + new * 0.3) for old, new in pairs]):
            return tf.identity(moments[0]), tf.identity(moments[1])

    used = tf.cond(training, updated, lambda: (mean.value(), variance.value()))
    return scale * (x - used[0]) / tf.sqrt(used[1] + 1e-3) + offset


def labels():
    return tf.placeholder(tf.int64, [None], "labels")


def entropy(logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels(), logits=logits))


def descend(loss):
    return tf.train.GradientDescentOptimizer(0.05).minimize(loss)


def switch(name="training"):
    return tf.placeholder(tf.bool, [], name)


def run(folder, build, freeze=False):
    """`build` gives the output; or that, an update, and perhaps feeds for prediction and for training."""
    folder.mkdir(parents=True)
    with tf.Graph().as_default() as graph:
        built = build()
        output, update, predicting, training = (*(built if isinstance(built, tuple) else [built]), None, None, None)[:4]
        known = {"images": PIXELS / 255, "labels": LABELS, "values": LABELS * 2.5 + 1, "keep": 1.0, "training": False}
        feeds = {f"{op.name}:0": known[op.name] for op in graph.get_operations() if op.name in known}
        trains = feeds | ({"training:0": True} if "training:0" in feeds else {}) | (training or {})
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


# Networks that must be exact.


@program
def switched_norms():
    training = switch()
    x = tf.nn.relu(fused_norm(conv(images()), training))
    x = tf.nn.relu(written_norm(dense(x + written_norm(conv(x), training), 5), training))
    logits = dense(x)
    return logits, tf.train.MomentumOptimizer(0.05, 0.9).minimize(entropy(logits))


@program
def norm_saved_in_training():
    x = conv(images())
    logits = dense(fused_norm(x, True))
    update = tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True).minimize(entropy(logits))
    scale, offset, mean, variance, matrix, bias = tf.global_variables()[1:7]
    y = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    return tf.matmul(tf.reshape(y, [6, -1]), matrix) + bias, update


@program
def functional_conds():
    tf.enable_control_flow_v2()
    testing, x = tf.placeholder_with_default(False, [], "testing"), tf.nn.relu(conv(images()))
    x = tf.cond(testing, lambda: x, lambda: tf.nn.dropout(x, rate=0.25, noise_shape=[tf.shape(x)[0], 1, 1, 4]))
    tf.disable_control_flow_v2()
    return dense(x), None, {testing: True}


@program
def dropouts():
    keep, training, x = tf.placeholder(tf.float32, [], "keep"), switch(), conv(images())
    x = x / keep * tf.floor(keep + tf.random_uniform(tf.shape(x)))
    x = tf.nn.dropout(dense(x, 8), keep_prob=tf.cond(training, lambda: 0.6, lambda: 1.0))
    kept = tf.where(tf.random_uniform(tf.shape(x)) < 0.7, x / 0.7, tf.zeros_like(x))
    return dense(tf.cond(training, lambda: kept, lambda: x))


@program
def channels_first():
    x = tf.transpose(images(), [0, 3, 1, 2])
    x = tf.nn.conv2d(x, variable(3, 3, 3, 4), [1, 1, 2, 2], "SAME", data_format="NCHW")
    x = tf.nn.relu(tf.nn.bias_add(x, variable(4), "NCHW"))
    x = tf.concat([x, tf.pad(x[:, :2, 1:], [[0, 0], [0, 0], [0, 1], [0, 0]])], 1)
    scale, offset, mean, variance = (tf.reshape(each, [1, 6, 1, 1]) for each in norm_variables(x))
    x = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    x = tf.nn.dropout(tf.reshape(x, [tf.shape(x)[0], -1]), keep_prob=tf.placeholder(tf.float32, [], "keep"))
    return tf.matmul(x, variable(3, 216), transpose_b=True)


@program
def separable_and_atrous():
    x = tf.nn.separable_conv2d(images(6), variable(3, 3, 3, 2), variable(1, 1, 6, 4), [1, 1, 1, 1], "SAME", rate=[2, 2])
    x = tf.nn.atrous_conv2d(x, variable(3, 3, 4, 4), 3, "VALID")
    x = conv(x, padding=[[0, 0], [2, 0], [0, 1], [0, 0]])
    return tf.matmul(tf.reshape(x, [6, -1]), variable(x.shape[1:].num_elements(), 3))


@program
def written_activations():
    x = conv(images())
    x = conv(0.6 * x + 0.4 * tf.abs(x))
    x = conv(tf.nn.relu(x) + variable(4) * (x - tf.abs(x)) * 0.5)
    x = conv(x * tf.nn.relu6(x + 3) * (1 / 6))
    x = conv(0.5 * x * (1 + tf.erf(x / 2**0.5)))
    mean, variance = tf.nn.moments(x, [3], keep_dims=True)
    x = tf.nn.batch_normalization(x, mean, variance, variable(4), variable(4), 1e-5)
    logits = dense(x * tf.sigmoid(x))
    return tf.exp(logits) / tf.reduce_sum(tf.exp(logits), 1, keepdims=True)


@program
def attention():
    x = conv(images())
    x = x * tf.reshape(tf.sigmoid(dense(tf.reduce_max(x, [1, 2]), 4)), [-1, 1, 1, 4])
    both = tf.concat([tf.reduce_mean(x, 3, keepdims=True), tf.reduce_max(x, 3, keepdims=True)], 3)
    x = tf.tensordot(x * tf.sigmoid(conv(both, 1)), variable(4, 5), 1)
    return dense(tf.nn.l2_normalize(dense(x, 7), 1))


@program
def prepared_inside():
    red, green, blue = tf.split(images() * 255, 3, 3)
    x = tf.concat([blue - 104, green - 117, red - 124], 3) / 60
    x = tf.image.resize_bilinear(x[:, 1:, ::-1], [7, 9]) - RANDOM.rand(7, 9, 3).astype(np.float32)
    return dense(conv(tf.image.rgb_to_grayscale(x)))


@program
def mapped_standardisation():
    return dense(conv(tf.map_fn(tf.image.per_image_standardization, images())))


@program
def mapped_by_function():
    tf.enable_control_flow_v2()
    x = tf.map_fn(lambda image: tf.image.per_image_standardization(image)[2:], images())
    tf.disable_control_flow_v2()
    return dense(conv(x))


@program
def two_heads():
    x = tf.nn.relu(dense(images(), 8))
    heads = [dense(x, 3), dense(x, 2)]
    targets = tf.split(tf.placeholder_with_default(np.zeros((6, 5), np.float32), [None, 5]), [3, 2], 1)
    for head, target in zip(heads, targets, strict=True):
        tf.reduce_mean(tf.square(head - target))
    return heads


@program
def steering():
    value = 2 * tf.atan(dense(tf.nn.elu(conv(images())), 1))
    loss = tf.reduce_mean(tf.abs(value[:, 0] - tf.placeholder(tf.float32, [None], "values")))
    return value, descend(loss + 0.01 * tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()]))


def piped(prepare, batch_first=False):
    records = [pixels.transpose(2, 0, 1).tobytes() for pixels in PIXELS]
    data = tf.data.Dataset.from_tensor_slices(records)
    data = data.map(lambda record: tf.transpose(tf.reshape(tf.decode_raw(record, tf.uint8), [3, 12, 12]), [1, 2, 0]))
    data = data.repeat().batch(6).map(prepare) if batch_first else data.map(prepare).repeat().batch(6)
    return dense(conv(tf.data.make_one_shot_iterator(data.prefetch(1)).get_next()))


@program
def dataset_functions():
    return piped(lambda image: tf.image.per_image_standardization(tf.cast(image[2:, :, ::-1], tf.float32)))


@program
def dataset_of_batches():
    return piped(lambda batch: tf.image.resize_nearest_neighbor(tf.cast(batch, tf.float32) / 127.5 - 1, [5, 5]), True)


@program
def decoded_inside():
    file = tf.placeholder(tf.string, [], "file")
    image = tf.image.decode_image(file, 3, expand_animations=False)
    x = tf.image.resize_bilinear(tf.cast(image, tf.float32)[None], [12, 12]) / 255
    x.set_shape([1, 12, 12, 3])
    first = tf.Session(config=CONFIG).run(tf.image.encode_png(PIXELS[0]))
    return dense(conv(x)), None, {file: first}


@program
def noise_in_training():
    training, x = switch(), conv(images())
    x = tf.cond(training, lambda: tf.nn.dropout(x, rate=0.1), lambda: x)
    return dense(tf.cond(training, lambda: x + tf.random_normal(tf.shape(x)), lambda: x))


@program
def layer_norm_as_batch_norm():
    """As Keras 2 builds it."""
    x = conv(images())
    pixels = tf.shape(x)[0] * 144
    grouped = tf.reshape(x, [1, pixels, 4, 1])
    y = tf.nn.fused_batch_norm(grouped, tf.ones([pixels]), tf.zeros([pixels]), data_format="NCHW")[0]
    return dense(tf.reshape(y, tf.shape(x)) * variable(4) + variable(4))


@program
def binary():
    return tf.sigmoid(dense(images(), 1))


@program
def constant_channels():
    x = conv(images())
    return dense(tf.concat([tf.ones_like(x[..., :1]), x, tf.zeros([tf.shape(x)[0], 12, 12, 2])], 3))


@program
def fed_queue():
    """As an Estimator's numpy_input_fn builds it."""
    queue, fed = tf.FIFOQueue(6, [tf.float32], [[12, 12, 3]]), tf.placeholder(tf.float32)
    queue.enqueue_many([fed])
    batch = queue.dequeue_up_to(6)
    return dense(conv(batch)), None, {batch: PIXELS / 255}


def fit_on_pictures(folder):
    """Four classes of generated 8x8 pictures. Their colour, brightness and rim all count."""
    folder.mkdir()
    RANDOM.seed(0)
    random = np.random.RandomState(0)
    outputs = random.randint(0, 4, 400)
    looks = np.array([[200, 120, 60], [60, 120, 200], [130, 70, 20], [200, 120, 60]])[:, None, None] + np.zeros(
        (8, 8, 1)
    )
    looks[3, 2:6, 2:6] = looks[1, 0, 0]
    pixels = np.clip(
        looks[outputs] + random.normal(0, 90, (400, 8, 8, 3)) + random.normal(0, 30, (400, 1, 1, 1)), 0, 255
    ).astype(np.uint8)
    fed = np.pad(pixels, [(0, 0), (2, 2), (2, 2), (0, 0)])[..., ::-1] / 127.5 - 1
    with tf.Graph().as_default(), tf.Session(config=CONFIG) as session:
        logits = dense(tf.cos(dense(images(), 16)), 4)
        update = tf.train.AdamOptimizer(0.01).minimize(entropy(logits))
        session.run(tf.global_variables_initializer())
        for _ in range(60):
            session.run(update, {"images:0": fed, "labels:0": outputs})
        tf.train.Saver().save(session, str(folder / "model"))
        np.savez(folder / "pictures.npz", pixels=pixels, outputs=outputs, logits=session.run(logits, {"images:0": fed}))


# Training that must go on as in TensorFlow, or have its difference listed.


def trained(loss_of, update_of=descend):
    logits = dense(tf.nn.relu(dense(images(), 6)))
    return logits, update_of(loss_of(logits))


def one_hot():
    return tf.one_hot(labels(), 3)


def kernels():
    return [each for each in tf.trainable_variables() if len(each.shape) > 1]


@program
def smoothed():
    return trained(lambda logits: tf.losses.softmax_cross_entropy(one_hot(), logits, label_smoothing=0.1))


@program
def summed_by_hand():
    def update(loss):
        every = tf.trainable_variables()
        total = loss + 0.02 * tf.reduce_sum(kernels()[0] ** 2)
        return tf.train.AdamOptimizer(0.01).apply_gradients(
            zip(tf.gradients(total, every, gate_gradients=True), every, strict=True)
        )

    return trained(lambda logits: -tf.reduce_sum(one_hot() * tf.nn.log_softmax(logits)), update)


@program
def only_the_head():
    optimizer = tf.train.AdamOptimizer(0.01)
    return trained(entropy, lambda loss: optimizer.minimize(loss, var_list=tf.trainable_variables()[2:]))


@program
def mean_of_all():
    return trained(lambda logits: -tf.reduce_mean(one_hot() * tf.log(tf.nn.softmax(logits))))


@program
def hinge():
    return trained(lambda logits: tf.losses.hinge_loss(one_hot(), logits))


@program
def penalty_for_each_image():
    def loss(logits):
        each = tf.nn.softmax_cross_entropy_with_logits_v2(one_hot(), logits)
        return tf.reduce_sum(each + 0.1 * tf.nn.l2_loss(kernels()[0]))

    return trained(loss)


@program
def activity_penalty():
    hidden = tf.nn.relu(dense(images(), 6))
    logits = dense(hidden)
    return logits, descend(entropy(logits) + 0.1 * tf.reduce_mean(hidden))


@program
def huber():
    value = dense(images(), 1)[:, 0]
    return value, descend(tf.losses.huber_loss(tf.placeholder(tf.float32, [None], "values"), value))


@program
def clipped_by_norm():
    def update(loss):
        every = tf.trainable_variables()
        clipped = [tf.clip_by_norm(gradient, 0.1) for gradient in tf.gradients(loss, every)]
        return tf.train.GradientDescentOptimizer(0.05).apply_gradients(zip(clipped, every, strict=True))

    return trained(entropy, update)


@program
def shrunk_after_each_update():
    def update(loss):
        with tf.control_dependencies([descend(loss)]):
            return tf.group([each.assign(each.read_value() * 0.9) for each in kernels()])

    return trained(entropy, update)


@program
def averaged_afterwards():
    def update(loss):
        with tf.control_dependencies([descend(loss)]):
            return tf.train.ExponentialMovingAverage(0.6).apply(tf.trainable_variables())

    return trained(entropy, update)


@program
def in_steps():
    step = tf.train.get_or_create_global_step()
    rate = tf.train.piecewise_constant(step, [1, 5], [0.1, 0.02, 0.001])
    return trained(entropy, lambda loss: tf.train.GradientDescentOptimizer(rate).minimize(loss, step))


# Graphs that must be refused.


@program
def unknown_operations():
    return dense(tf.cumsum(conv(tf.tan(conv(images()))), 1))


@program
def python_code():
    x = tf.py_func(lambda batch: batch[..., ::-1].copy(), [images()], tf.float32, name="flip")
    return dense(conv(tf.reshape(x, [-1, 12, 12, 3])))


@program
def mixes_images():
    x = conv(images())
    return dense(x - tf.reduce_mean(x, 0))


@program
def normalised_by_the_batch():
    x = conv(images())
    return dense(tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), variable(4), variable(4), 1e-3))


@program
def noisy():
    x = conv(images())
    return dense(x + tf.random_normal(tf.shape(x)))


@program
def random_depth():
    x = conv(images())
    return dense(tf.cond(tf.random_uniform([]) < 0.8, lambda: tf.nn.relu(x), lambda: x))


@program
def fed_gain():
    gain = tf.placeholder(tf.float32, [], "gain")
    return dense(conv(images()) * gain), None, {gain: 2.0}


@program
def two_images():
    other = tf.placeholder(tf.float32, [None, 12, 12, 3], "other")
    return dense(conv(images()) - conv(other)), None, {other: PIXELS}


@program
def segmenter():
    return conv(conv(images()), 2)


@program
def detector():
    boxes = tf.reshape(conv(images()), [-1, 4])
    return tf.image.non_max_suppression(boxes, boxes[:, 0], 3)


@program
def hue_in_the_pipeline():
    return piped(lambda image: tf.image.adjust_hue(tf.cast(image, tf.float32), 0.2))


# Random graphs.


def _norm(x, pick):
    scale, offset, mean, variance = norm_variables(x)
    return pick(
        lambda: tf.nn.batch_normalization(x, mean, variance, pick(offset, None), pick(scale, None), 1e-3),
        lambda: tf.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0],
        lambda: (x - mean) / (tf.sqrt(variance) + 0.01) * scale + offset,
        lambda: tf.nn.batch_normalization(
            x, *tf.nn.moments(x, pick([3], [1, 2], [1, 2, 3], [1]), keep_dims=True), offset, scale, 0.1
        ),
        lambda: tf.image.per_image_standardization(x),
        lambda: tf.nn.lrn(x, 1, 1.5, 0.3, 0.6),
    )()


def _moved(x, pick):
    _, height, width, channels = x.shape.as_list()
    return pick(
        lambda: tf.transpose(x, pick([0, 2, 1, 3], [0, 3, 1, 2], [0, 2, 3, 1])),
        lambda: tf.reverse(x, [pick(1, 2, 3)]),
        lambda: x[:, height // 3 :, :: pick(1, 2, -1), : max(1, channels - 1)],
        lambda: tf.reshape(
            x, [-1, *pick((width, height, channels), (channels, height, width), (1, height * width, channels))]
        ),
        lambda: tf.gather(x, RANDOM.randint(0, size(x, 3), 3), axis=3),
        lambda: tf.tile(x, [1, *pick((2, 1, 1), (1, 1, 2))]),
        lambda: tf.pad(x, [[0, 0], [1, 2], [0, 1], pick([0, 0], [1, 0])], constant_values=pick(0, 0.5)),
        lambda: tf.pad(x, [[0, 0], [height // 2, 0], [0, width // 2], [0, 0]], pick("REFLECT", "SYMMETRIC")),
        lambda: tf.stack(tf.unstack(x, axis=3)[::-1], pick(1, 3)),
        lambda: tf.depth_to_space(conv(x, 8), 2),
        lambda: pick(tf.image.resize_bilinear, tf.image.resize_nearest_neighbor, tf.image.resize_bicubic)(
            x, [pick(3, 7, 14), 5], **pick({}, {"align_corners": True}, {"half_pixel_centers": True})
        ),
    )()


def _elementwise(x, pick):
    numbers = RANDOM.uniform(0.5, 1.5, pick((), (size(x),), x.shape.as_list()[1:], (size(x, 2), 1))).astype(np.float32)
    other = pick(tf.constant, tf.Variable)(numbers)
    return pick(
        *(lambda: x + other, lambda: x - other, lambda: other - x, lambda: x * other, lambda: x / other),
        *(lambda: other / (1 + tf.square(x)), lambda: tf.maximum(x, pick(0.0, 0.1 * x, 1.5 * x, -0.3))),
        *(lambda: tf.clip_by_value(x, pick(0.0, -0.2), pick(0.3, 6.0)), lambda: tf.minimum(x, pick(0.2, 0.5 * x))),
        *(
            lambda: tf.where(x > 0, x, 0.3 * x),
            lambda: tf.nn.relu(x) - other * tf.nn.relu(-x),
            lambda: x * tf.sigmoid(pick(1, 1.7) * x),
        ),
        lambda: (
            x - pick(tf.reduce_mean, tf.reduce_max, tf.reduce_min)(x, pick([1], [3], [1, 2], [2, 3]), keepdims=True)
        ),
        lambda: tf.nn.dropout(x, keep_prob=tf.get_default_graph().get_tensor_by_name("keep:0")),
        lambda: pick(
            tf.nn.relu,
            tf.nn.relu6,
            tf.nn.leaky_relu,
            tf.nn.elu,
            tf.nn.selu,
            tf.tanh,
            tf.nn.softplus,
            tf.nn.softmax,
            tf.abs,
        )(x),
    )()


def _filter(x, pick):
    padding, stride = pick("SAME", "VALID") if min(size(x, 1), size(x, 2)) > 4 else "SAME", pick(1, 1, 2)
    strides = [1, stride, stride, 1]
    return pick(
        lambda: conv(x, pick(1, 2, 5), pick(1, 2, 3), stride, padding) + pick(0.0, variable(1)),
        lambda: tf.nn.depthwise_conv2d(x, variable(2, 3, size(x), pick(1, 2)), strides, padding),
        lambda: tf.nn.atrous_conv2d(x, variable(2, 3, size(x), 3), 2, padding),
        lambda: pick(tf.nn.max_pool, tf.nn.avg_pool)(x, [1, pick(2, 3), 2, 1], strides, padding),
    )()


def _branches(x, pick):
    other = _elementwise(conv(x, size(x)), pick)
    joins = (
        tf.add,
        tf.subtract,
        tf.multiply,
        tf.maximum,
        tf.minimum,
        tf.squared_difference,
        lambda a, b: tf.add_n([a, b, a]),
    )
    return pick(*joins, lambda a, b: tf.concat([a, b], pick(1, 2, 3)))(x, other)


def _stranger(x, pick):
    """What torchcorn lacks, and what mixes the images of a batch."""
    return pick(
        *(
            tf.floor,
            tf.sign,
            tf.math.asinh,
            lambda x: tf.cumsum(x, 2),
            lambda x: tf.roll(x, 1, 1),
            lambda x: tf.reverse(x, [0]),
        ),
        *(lambda x: x / tf.reduce_max(tf.abs(x)), lambda x: tf.cast(tf.cast(x * 4, tf.int32), tf.float32)),
        *(lambda x: x * tf.cast(x > 0.1, tf.float32), lambda x: tf.where(x > 0.1, x, 0.3 * x), lambda x: x + x[:1]),
        lambda x: x * tf.reshape(tf.range(6.0), [6, 1, 1, 1]),
        lambda x: tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [-1, *x.shape.as_list()[1:]]),
    )(x)


def random_graph(seed):
    """Every fourth holds an operation that must be refused."""
    RANDOM.seed(seed)

    def pick(*options):
        return options[RANDOM.randint(len(options))]

    tf.placeholder(tf.float32, [], "keep")
    x, steps = (
        images(pick(None, None, 6)),
        [pick(_norm, _moved, _elementwise, _elementwise, _filter, _branches) for _ in range(6)],
    )
    steps.insert(RANDOM.randint(7), _filter if seed % 4 else _stranger)
    for step in steps:
        x = step(x, pick)
        x = conv(x, 3, 1) if size(x) > 24 else x
    return dense(pick(x, tf.reduce_mean(x, [1, 2])))


if __name__ == "__main__":
    root, first, last = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if first == 0:
        for name, build in PROGRAMS.items():
            run(root / name, build)
        fit_on_pictures(root / "fitted")
    for seed in range(first, last):
        run(root / str(seed), partial(random_graph, seed), freeze=seed % 3 == 1)
