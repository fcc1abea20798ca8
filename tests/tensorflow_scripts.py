"""TensorFlow 1 programs as their authors write them, with no knowledge of torchcorn. Runs on 1.13 to 2.x.

`save FOLDER` trains each small network and leaves FOLDER/NAME/model.* with expected.npz beside it.
`restore FOLDER` restores FOLDER/NAME's newest checkpoint into the original pipeline NAME, and leaves restored.npz.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

tf.logging.set_verbosity(tf.logging.ERROR)
tf.disable_v2_behavior()
RANDOM = np.random.RandomState(0)
PIXELS = RANDOM.randint(0, 256, (6, 12, 12, 3)).astype(np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0])
CONFIG = tf.ConfigProto(device_count={"CPU": 2}, inter_op_parallelism_threads=4)


def weight(*shape, **options):
    return tf.Variable(tf.truncated_normal(shape, stddev=0.1), **options)


def bias(size, **options):
    return tf.Variable(tf.constant(0.1, shape=[size]), **options)


def flat(x):
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def dense(x, units):
    return tf.matmul(flat(x), weight(flat(x).shape.as_list()[1], units)) + bias(units)


def conv(x, channels):
    return tf.nn.conv2d(x, weight(3, 3, x.shape.as_list()[3], channels), [1, 1, 1, 1], "SAME") + bias(channels)


def images():
    return tf.placeholder(tf.float32, [None, 12, 12, 3], "images")


def entropy(logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=LABELS, logits=logits))


def finish(folder, logits, updates=(), feeds=None, saver=None, pixels=PIXELS):
    """Three steps, a checkpoint, and three more steps. `updates` run one after another."""
    feeds = {"images:0": PIXELS / 255} if feeds is None else feeds
    with tf.Session(config=CONFIG) as session:
        session.run(tf.global_variables_initializer())
        coordinator = tf.train.Coordinator()
        tf.train.start_queue_runners(session, coordinator)
        for update in list(updates) * 3:
            session.run(update, feeds)
        (saver or tf.train.Saver()).save(session, str(folder / "model"))
        expected = {"pixels": pixels, "labels": LABELS, "logits": session.run(logits, feeds)}
        for update in list(updates) * 3:
            session.run(update, feeds)
        expected.update(session.run({"later/" + each.op.name: each for each in tf.global_variables()}))
        coordinator.request_stop()
        coordinator.join()
    np.savez(str(folder / "expected.npz"), **expected)


def every_layer(folder):
    keep = tf.placeholder(tf.float32, name="keep")
    x = (images() - 128) / 64
    x = tf.nn.relu(tf.nn.conv2d(x, weight(3, 3, 3, 6, use_resource=True), [1, 2, 2, 1], "SAME"))
    x = tf.nn.lrn(tf.nn.max_pool(x, [1, 3, 3, 1], [1, 1, 1, 1], "SAME"), 2, 1.5, 0.2, 0.75)
    x = tf.nn.bias_add(tf.nn.conv2d(x, weight(2, 3, 6, 4), [1, 1, 1, 1], "VALID"), bias(4, use_resource=True))
    x = tf.nn.dropout(tf.nn.avg_pool(tf.nn.relu(x), [1, 2, 2, 1], [1, 2, 2, 1], "SAME"), keep_prob=keep)
    matrix = weight(24, 3, name="matrix")
    logits = bias(3) + tf.matmul(flat(x), matrix)
    tf.nn.l2_loss(tf.trainable_variables()[0]) * 5  # Made, but never added to the loss.
    step = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(0.05, step, 4, 0.5)
    loss = entropy(logits) + 0.01 * tf.reduce_sum(tf.square(matrix))
    update = tf.train.MomentumOptimizer(rate, 0.8, use_nesterov=True).minimize(loss, step)
    average = tf.train.ExponentialMovingAverage(0.7).apply(tf.trainable_variables())
    finish(folder, logits, [average, update], {"images:0": PIXELS, keep: 1})


def softmax_tutorial(folder):
    pixels = RANDOM.randint(0, 256, (6, 28, 28, 1)).astype(np.uint8)
    x = tf.placeholder(tf.float32, [None, 784])
    logits = tf.matmul(x, tf.Variable(tf.zeros([784, 3]))) + tf.Variable(tf.zeros([3]))
    loss = -tf.reduce_sum(tf.one_hot(LABELS, 3) * tf.log(tf.nn.softmax(logits)))
    update = tf.train.GradientDescentOptimizer(0.001).minimize(loss)
    finish(folder, logits, [update], {x: pixels.reshape(6, 784) / 255}, pixels=pixels)


def scoped_adam(folder):
    with tf.variable_scope("net"):
        kernel = tf.get_variable("kernel", [3, 3, 3, 3])
        x = tf.nn.conv2d(images(), kernel, [1, 1, 1, 1], "SAME") + tf.get_variable("bias", [3])
        logits = tf.reduce_mean(tf.nn.relu(x), [1, 2])
        loss = tf.losses.softmax_cross_entropy(tf.one_hot(LABELS, 3), logits)
        update = tf.train.AdamOptimizer(0.01, 0.8, 0.9, 1e-3).minimize(loss)
    finish(folder, logits, [update], {"net/images:0": PIXELS / 255})


def flagged_dropout(folder):
    training = tf.placeholder_with_default(False, [])
    hidden = tf.nn.relu(dense(images(), 5))
    logits = dense(tf.cond(training, lambda: tf.nn.dropout(hidden, rate=0.3), lambda: tf.identity(hidden)), 3)
    finish(folder, logits, [tf.train.RMSPropOptimizer(0.01).minimize(entropy(logits))])


def embellished(folder):
    logits = dense(images(), 3)
    loss = tf.losses.softmax_cross_entropy(
        tf.one_hot(LABELS, 3), tf.nn.softmax(logits), tf.gather([1.0, 2.0, 3.0], LABELS), label_smoothing=0.1
    )
    loss += 0.01 * tf.reduce_sum(tf.abs(tf.trainable_variables()[0]))
    rate = tf.placeholder(tf.float32, name="rate")
    optimizer = tf.train.GradientDescentOptimizer(rate)
    clipped = [(tf.clip_by_value(gradient, -1, 1), each) for gradient, each in optimizer.compute_gradients(loss)]
    finish(folder, logits, [optimizer.apply_gradients(clipped)], {"images:0": PIXELS / 255, rate: 0.01})


def copies(folder, trained):
    x = images()
    networks = [tf.identity(dense(tf.nn.relu(dense(x, 4)), 3), "logits") for _ in range(3)]
    updates = [tf.train.AdamOptimizer(0.01).minimize(entropy(logits)) for logits in networks]
    finish(folder, networks[trained[0]], [updates[index] for index in trained])


def cell_run_thrice(folder):
    copies(folder, [1])


def two_trained(folder):
    copies(folder, [2, 0])


def inference_only(folder):
    logits = dense(tf.nn.relu(conv(images(), 2)), 3)
    renamed = {f"saved_{number}": variable for number, variable in enumerate(tf.global_variables())}
    finish(folder, logits, saver=tf.train.Saver(renamed))


def regression(folder):
    values = tf.squeeze(dense(tf.nn.relu(dense(images(), 4)), 1), 1)
    loss = tf.reduce_mean(tf.square(values - LABELS))
    finish(folder, values, [tf.train.GradientDescentOptimizer(0.001).minimize(loss)])


def queued(folder, prepare):
    path = str(folder / "train.tfrecords")
    with tf.python_io.TFRecordWriter(path) as writer:
        for pixels in PIXELS:
            example = tf.train.Example()
            example.features.feature["img_raw"].bytes_list.value.append(pixels.tobytes())
            writer.write(example.SerializeToString())
    _, record = tf.TFRecordReader().read(tf.train.string_input_producer([path]))
    raw = tf.parse_single_example(record, {"img_raw": tf.FixedLenFeature([], tf.string)})["img_raw"]
    image = prepare(tf.cast(tf.reshape(tf.decode_raw(raw, tf.uint8), [12, 12, 3]), tf.float32))
    _, batch = tf.train.batch([tf.constant(0), image], 6)
    logits = dense(tf.nn.relu(conv(batch, 2)), 3)
    finish(folder, logits, [tf.train.GradientDescentOptimizer(0.01).minimize(entropy(logits))], {})


def queue_of_records(folder):
    queued(folder, lambda image: image * (1.0 / 255) - 0.5)


def queue_standardised(folder):
    queued(folder, lambda image: tf.image.per_image_standardization(tf.clip_by_value(image, 0, 255)))


def unsupported(folder, build):
    logits = dense(build(images()), 3)
    finish(folder, logits, [tf.train.GradientDescentOptimizer(0.01).minimize(entropy(logits))])


def tanh_and_elu(folder):
    unsupported(folder, lambda x: tf.tanh(conv(tf.nn.elu(conv(x, 2)), 2)))


def residual(folder):
    unsupported(folder, lambda x: (lambda first: first + conv(first, 2))(conv(x, 2)))


def channels_first_flatten(folder):
    unsupported(folder, lambda x: tf.transpose(conv(x, 2), [0, 3, 1, 2]))


def dilated(folder):
    logits = dense(tf.nn.atrous_conv2d(images(), weight(3, 3, 3, 2), 2, "SAME"), 3)
    finish(folder, logits)


def padded_input(folder):
    unsupported(folder, lambda x: conv(tf.pad(x, [[0, 0], [2, 2], [2, 2], [0, 0]]), 2))


def side_effects(folder):
    """Running any layer of this graph writes a file."""
    with tf.control_dependencies([tf.write_file(str(folder / "ran"), "yes")]):
        logits = dense(images(), 3)
    finish(folder, logits)
    (folder / "ran").unlink()


def sharded(folder):
    with tf.device("/cpu:0"):
        hidden = tf.nn.relu(dense(images(), 4))
    with tf.device("/cpu:1"):
        logits = dense(hidden, 3)
    finish(folder, logits, saver=tf.train.Saver(sharded=True))


def partitioned(folder):
    matrix = tf.get_variable("matrix", [432, 3], partitioner=tf.fixed_size_partitioner(5))
    finish(folder, tf.matmul(flat(images()), matrix) + bias(3))


def single_file(folder):
    finish(folder, dense(images(), 3), saver=tf.train.Saver(write_version=1))


def many_blocks(folder):
    """An index block holds 256 KB, so this takes many long names. A string and a half lie among them."""
    names = [f"scope/{number:04d}/{RANDOM.bytes(500).hex()}" for number in range(900)]
    values = [np.int64(number) for number in range(900)] + [b"text", np.float16([1.5, 2])]
    names += ["text", "half"]
    tensors = [tf.constant(value) for value in values]
    save = tf.raw_ops.SaveV2 if hasattr(tf, "raw_ops") else sys.modules["tensorflow.python.ops.gen_io_ops"].save_v2
    with tf.Session(config=CONFIG) as session:
        session.run(
            save(prefix=str(folder / "model"), tensor_names=names, shape_and_slices=[""] * 902, tensors=tensors)
        )


SAVED = [every_layer, softmax_tutorial, scoped_adam, flagged_dropout, cell_run_thrice, two_trained, inference_only]
SAVED += [regression, queue_of_records, queue_standardised, tanh_and_elu, residual, channels_first_flatten, dilated]
SAVED += [embellished, padded_input, side_effects, sharded, partitioned, single_file, many_blocks]


def corn_tutorial(pixels):
    x = pixels * (1.0 / 255) - 0.5
    for scope, channels in (("layer1-conv1", 64), ("layer3-conv2", 128)):
        with tf.variable_scope(scope):
            x = tf.nn.conv2d(x, weight(5, 5, x.shape.as_list()[3], channels), [1, 1, 1, 1], "SAME")
            x = tf.nn.relu(tf.nn.bias_add(x, bias(channels)))
        x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "SAME")
    with tf.variable_scope("layer5-fc1"):
        x = tf.nn.relu(dense(x, 10))
    with tf.variable_scope("layer6-fc2"):
        logits = dense(x, 3)
    step = tf.Variable(0, trainable=False)
    penalty = tf.add_n([1e-4 * tf.nn.l2_loss(matrix) for matrix in tf.trainable_variables()[4::2]])
    rate = tf.train.exponential_decay(0.001, step, 5, 0.99, staircase=True)
    return logits, step, 0.99, tf.train.AdamOptimizer(rate).minimize(entropy(logits) + penalty, step)


def mnist_softmax(pixels):
    return dense(pixels / 255, 3), None, None, None


def mnist_mlp(pixels):
    return dense(tf.nn.relu(dense(pixels / 255, 500)), 3), tf.Variable(0, trainable=False), 0.99, None


def named(scope, *shape):
    with tf.variable_scope(scope):
        return tf.get_variable("weights", shape), tf.get_variable("biases", shape[-1:])


def mnist_feed(pixels):
    x = tf.nn.relu_layer(flat(pixels / 255), *named("hidden1", 432, 128))
    x = tf.nn.xw_plus_b(tf.nn.relu_layer(x, *named("hidden2", 128, 32)), *named("softmax_linear", 32, 3))
    return x, tf.Variable(0, name="global_step", trainable=False), None, None


def cifar10_tutorial(pixels):
    def block(x, kernel, biases):
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME"), biases))

    def pool(x):
        return tf.nn.max_pool(x, [1, 3, 3, 1], [1, 2, 2, 1], "SAME")

    def norm(x):
        return tf.nn.lrn(x, 4, bias=1.0, alpha=0.001 / 9.0, beta=0.75)

    x = tf.map_fn(tf.image.per_image_standardization, pixels[:, 2:10, 2:10])
    x = pool(norm(block(norm(pool(block(x, *named("conv1", 5, 5, 3, 64)))), *named("conv2", 5, 5, 64, 64))))
    x = tf.nn.relu_layer(tf.nn.relu_layer(flat(x), *named("local3", 256, 384)), *named("local4", 384, 192))
    return tf.nn.xw_plus_b(x, *named("softmax_linear", 192, 3)), tf.train.get_or_create_global_step(), 0.9999, None


def values(pixels):
    return dense(tf.nn.relu(dense(pixels / 255, 500)), 1)[:, 0], None, None, None


def normalised(x, name, kernel, channels=None, stride=1):
    """A convolution, depthwise where it has no `channels`, and the batch norm after it."""
    strides, inputs = [1, stride, stride, 1], x.shape.as_list()[3]
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [kernel, kernel, inputs, channels or 1])
        x = (tf.nn.conv2d if channels else tf.nn.depthwise_conv2d)(x, kernel, strides, "SAME")
        names = ("gamma", "beta", "moving_mean", "moving_variance")
        parts = [tf.get_variable(part, [channels or inputs], trainable="moving" not in part) for part in names]
        for statistic in parts[2:]:
            tf.add_to_collection(tf.GraphKeys.MOVING_AVERAGE_VARIABLES, statistic)
        return tf.nn.fused_batch_norm(x, *parts, epsilon=1e-5, is_training=False)[0]


def connected(x, name, units):
    with tf.variable_scope(name):
        return tf.nn.xw_plus_b(x, tf.get_variable("kernel", [x.shape[1], units]), tf.get_variable("bias", [units]))


def resnet(pixels):
    start = tf.nn.relu(normalised(pixels / 127.5 - 1, "stem", 3, 16))
    x = tf.nn.relu(start + normalised(tf.nn.relu(normalised(start, "a1", 3, 16)), "a2", 3, 16))
    x = normalised(tf.nn.relu(normalised(x, "b1", 3, 32, 2)), "b2", 3, 32) + normalised(x, "shortcut", 1, 32, 2)
    logits = connected(tf.reduce_mean(tf.nn.relu(x), [1, 2]), "head", 3)
    tf.train.MomentumOptimizer(0.01, 0.9).minimize(entropy(logits))  # For its slots.
    return logits, tf.train.create_global_step(), 0.9, None


def mobilenet(pixels):
    x = normalised(pixels / 127.5 - 1, "stem", 3, 8, 2)
    start = x * tf.nn.relu6(x + 3) / 6
    x = tf.nn.relu6(normalised(tf.nn.relu6(normalised(start, "expand", 1, 24)), "depthwise", 3))
    gate = connected(tf.nn.relu(connected(tf.reduce_mean(x, [1, 2]), "squeeze", 6)), "excite", 24)
    x = start + normalised(x * tf.nn.relu6(gate[:, None, None] + 3) / 6, "project", 1, 8)
    logits = connected(tf.reduce_mean(x, [1, 2]), "head", 3)
    tf.train.RMSPropOptimizer(0.01, centered=True).minimize(entropy(logits))
    return logits, tf.train.create_global_step(), 0, None


def restore(folder):
    """As the training script does, with every variable; then as the test script does, with the averages."""
    pixels = tf.constant(np.load(str(folder / "pixels.npy")), tf.float32)
    logits, step, decay, update = globals()[folder.name.replace("-", "_")](pixels)
    found, prefix = {}, tf.train.get_checkpoint_state(str(folder)).model_checkpoint_path
    with tf.Session(config=CONFIG) as session:
        if decay:
            average = tf.train.ExponentialMovingAverage(decay, step)
            tf.train.Saver(average.variables_to_restore()).restore(session, prefix)
            found["ema"] = session.run(logits)
            average.apply(tf.trainable_variables() + tf.moving_average_variables())
        tf.train.Saver().restore(session, prefix)
        found.update(raw=session.run(logits), step=-1 if step is None else session.run(step))
        if update is not None:
            session.run(update)
            found["trained_on"] = session.run(logits)
    np.savez(str(folder / "restored.npz"), **found)


if __name__ == "__main__":
    root = Path(sys.argv[2])
    jobs = [(each, root / each.__name__) for each in SAVED]
    for job, folder in jobs if sys.argv[1] == "save" else [(restore, each) for each in root.iterdir()]:
        folder.mkdir(exist_ok=True)
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            job(folder)
