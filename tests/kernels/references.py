"""Each operator against float64 torch, on seeded random shapes. Shared by the tests and their child processes."""

import math
import random
from functools import partial

import torch
from torch.nn import functional

from torchcorn.kernels import memory
from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.batch_norm import measure, normalise, recall
from torchcorn.kernels.channels import channel_means, gate_channels, join_channels
from torchcorn.kernels.conv import Tail, conv_block, convolve, convolve_tiles
from torchcorn.kernels.dense import linear
from torchcorn.kernels.dispatch import channels_first, channels_last
from torchcorn.kernels.lrn import local_response_norm
from torchcorn.kernels.pool import max_pool
from torchcorn.kernels.window import Window

TOLERANCE = 2e-5  # of the largest magnitude in the reference
NO_WINNER = 4


def assert_close(found, expected, tolerance=TOLERANCE):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def noise(*shape):
    """Normal values in the kernels' own memory, so that a test's allocator holds the inputs too."""
    return (memory.empty_images if len(shape) == 4 else memory.empty)(*shape).normal_()


def leaves(tensors, dtype=torch.float32):
    return [None if tensor is None else tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def ran_kernel(output):
    """Whether one of our autograd functions is in the output's graph."""
    nodes = [output.grad_fn]
    for node in nodes:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        nodes += [parent for parent, _ in node.next_functions if parent and parent not in nodes]
    return False


def assert_same_function(output, inputs, expected, exact_inputs):
    assert ran_kernel(output)
    assert_close(output, expected)
    gradient = noise(*output.shape)
    output.backward(gradient)
    expected.backward(gradient.double())
    for tensor, exact in zip(inputs, exact_inputs, strict=True):
        if tensor is not None and tensor.requires_grad:
            assert_close(tensor.grad, exact.grad)


def compare(operator, reference, *tensors):
    inputs, exact = leaves(tensors), leaves(tensors, torch.float64)
    assert_same_function(operator(*inputs), inputs, reference(*exact), exact)


def compare_conv(images, weight, bias, padding, relu, pool, needs=(True, True, True)):
    """Near-ties move a gradient by far more than rounding, so the reference takes the kernel's winners."""
    inputs, exact = leaves([images, weight, bias]), leaves([images, weight, bias], torch.float64)
    inputs = [t if t is None else t.requires_grad_(wanted) for t, wanted in zip(inputs, needs, strict=True)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = conv_block(*inputs, padding=padding, relu=relu, pool=pool)

    expected = functional.conv2d(*exact, padding=padding)
    if relu or pool:
        (winners,) = (tensor[:, : len(weight)].long() for tensor in saved if tensor.dtype == torch.uint8)
        best = functional.max_pool2d(expected, 2, ceil_mode=pool == "same") if pool else expected
        side, (height, width) = 2 if pool else 1, best.shape[2:]
        padded = functional.pad(expected, (0, 1, 0, 1), value=-math.inf)[:, :, : height * side, : width * side]
        windows = padded.unfold(2, side, side).unfold(3, side, side).flatten(4)
        chosen = windows.gather(4, winners[..., None] % NO_WINNER)[..., 0] * (winners != NO_WINNER)
        assert (chosen - (best.relu() if relu else best)).abs().max() <= TOLERANCE * expected.abs().max()
        expected = chosen
    assert_same_function(output, inputs, expected, exact)


def check_conv(pick):
    size, channels, filters = pick([3, 5]), pick([1, 3, 4, 7, 16, 32, 40, 64]), pick([5, 32, 64, 70])
    images = noise(pick([1, 2, 7]), channels, pick(range(6, 30)), pick(range(6, 60)))
    compare_conv(
        images.contiguous() if pick([False, False, True]) else images,
        noise(filters, channels, size, size),
        pick([None, noise(filters)]),
        padding=pick(["same", "valid"]),
        relu=pick([True, False]),
        pool=pick([None, "same", "valid"]),
        needs=pick([(True, True, True), (False, True, True), (False, True, False), (True, False, False)]),
    )


def check_pool(pick):
    size, stride, padding = pick([1, 2, 3, 4]), pick([1, 2, 3]), pick(["same", "valid"])

    def reference(images):
        for axis in (2, 3):
            length = images.shape[axis]
            total = max(size - (length % stride or stride), 0) if padding == "same" else 0
            margins = (0, 0) * (3 - axis) + (total // 2, total - total // 2)
            images = functional.pad(images, margins, value=-math.inf)
        return functional.max_pool2d(images, size, stride)

    # Whole numbers tie often, and the first of equals must win.
    images = noise(pick([1, 3]), pick([3, 16, 48]), pick(range(4, 14)), pick(range(4, 14))).round_()
    compare(lambda x: max_pool(x, size, stride, padding), reference, images)


def check_lrn(pick):
    radius, bias, alpha = pick([0, 2, 4, 20]), pick([1.0, 2.0]), pick([0.001, 0.3])

    def reference(images):
        index = torch.arange(images.shape[1])
        band = ((index[:, None] - index).abs() <= radius).double()
        return images / (bias + alpha * torch.einsum("nchw,cd->ndhw", images.square(), band)) ** 0.75

    images = noise(pick([1, 3]), pick([3, 16, 64]), pick(range(1, 9)), pick(range(1, 9)))
    compare(lambda x: local_response_norm(x, radius, bias, alpha, 0.75), reference, images)


def random_window(pick, sizes, strides):
    size = pick(sizes), pick(sizes)
    return Window(size, (pick(strides), pick(strides)), tuple(pick(range(size[index // 2])) for index in range(4)))


def reference_conv(window, groups, images, weight, bias):
    top, bottom, left, right = window.margins
    return functional.conv2d(
        functional.pad(images, (left, right, top, bottom)), weight, bias, window.stride, 0, 1, groups
    )


def stored(pick, weight):
    """In either of torch's layouts."""
    return pick([weight, noise(weight.numel()).view(weight.shape)])


def check_direct(pick, groups=1):
    window = pick([random_window(pick, [1, 2, 3, 7], [1, 2, 3])] * 2 + [Window((1, 1), (1, 1), (0, 0, 0, 0))])
    channels, filters = (groups, groups) if groups > 1 else (pick([1, 3, 16, 24, 70]), pick([1, 8, 32, 40, 100]))
    images = noise(pick([1, 2, 5]), channels, pick(range(7, 20)), pick(range(7, 20)))
    tensors = images, stored(pick, noise(filters, channels // groups, *window.size)), pick([None, noise(filters)])
    inputs, exact = leaves(tensors), leaves(tensors, torch.float64)
    inputs[pick([0, 1])].requires_grad_(pick([True, False]))
    assert_same_function(convolve(*inputs, window, groups), inputs, reference_conv(window, groups, *exact), exact)


def check_depthwise(pick):
    check_direct(pick, groups=pick([2, 16, 24, 40, 72]))


def check_wide(pick):
    """Enough channels that the filters are transformed in blocks, with any margins."""
    size, (channels, filters) = pick([3, 3, 5]), pick([(160, 144), (48, 496), (272, 96)])
    window = random_window(pick, [size], [1])
    images = noise(*pick([(2, channels, 5, 6), (3, channels, 9, 5), (1, channels, 5, 330)]))
    tensors = images, stored(pick, noise(filters, channels, size, size)), pick([None, noise(filters)])
    compare(lambda *inputs: convolve_tiles(*inputs, window), partial(reference_conv, window, 1), *tensors)


def check_tail(pick):
    """Prediction: each kind of convolution with batch norm, a residual sum and an activation in its own pass."""
    channels, activation, kind = pick([3, 16, 48]), pick([*Activation]), pick(["tiles", "direct", "depthwise"])
    filters, groups = (channels, channels) if kind == "depthwise" else (pick([16, 48]), 1)
    window = random_window(pick, [3], [1] if kind == "tiles" else [1, 2])
    images, weight, bias = noise(2, channels, 9, 7), noise(filters, channels // groups, 3, 3), noise(filters)
    per_channel = noise(filters), noise(filters).abs_(), noise(filters), noise(filters)
    expected = reference_conv(window, groups, images.double(), weight.double(), bias.double())
    residual = noise(*expected.shape)
    expected = functional.batch_norm(expected, *(tensor.double() for tensor in per_channel), eps=0.1) + residual
    tail = Tail(recall(filters, per_channel, 0.1).terms, residual, activation)
    operator = convolve_tiles if kind == "tiles" else partial(convolve, groups=groups)
    found = operator(images, weight, bias, window, tail=tail)
    assert (found - activation.stock(expected)).abs().max() <= TOLERANCE * expected.abs().max()


def check_batch_norm(pick):
    channels, training, has_residual = pick([3, 16, 24, 80]), pick([True, True, False]), pick([True, False, False])
    activation = pick([*Activation][: 2 if has_residual else None])
    running = [noise(channels), noise(channels).abs_()]
    exact_running = [tensor.double() for tensor in running]

    def operator(images, weight, bias, residual):
        per_channel = *running, weight, bias
        statistics = measure(images, per_channel, 0.2, 1e-3) if training else recall(channels, per_channel, 1e-3)
        return normalise(images, weight, bias, statistics, residual, activation)

    def reference(images, weight, bias, residual):
        output = functional.batch_norm(images, *exact_running, weight, bias, training, 0.2, 1e-3)
        return activation.stock(output if residual is None else output + residual)

    images = noise(pick([2, 5]), channels, pick(range(2, 14)), pick(range(2, 14))).add_(pick([0, 10]) * training)
    affine = pick([(noise(channels).mul_(3), noise(channels))] * 3 + [(None, None)])
    compare(operator, reference, images, *affine, noise(*images.shape) if has_residual else None)
    for found, expected in zip(running, exact_running, strict=True):
        assert_close(found, expected)


def check_channels(pick):
    def squeeze_and_excite(mean, gate, join):
        return lambda images, gates, other: gate(join([images, other, images]), gates) + mean(images).sum()

    count, sides, widths = pick([1, 3]), (pick(range(1, 9)), pick(range(1, 9))), (pick([3, 16, 40]), pick([1, 32]))
    tensors = (
        noise(count, widths[0], *sides),
        noise(count, sum(widths) + widths[0], 1, 1),
        noise(count, widths[1], *sides),
    )
    ours = squeeze_and_excite(partial(channel_means, keepdim=pick([True, False])), gate_channels, join_channels)
    compare(ours, squeeze_and_excite(partial(torch.mean, dim=(2, 3)), torch.mul, partial(torch.cat, dim=1)), *tensors)


def check_layouts(pick):
    images = noise(pick([1, 5]), pick([3, 16, 70]), pick([75, 80]), pick([74, 80]))
    planes = channels_first(images)
    assert planes.is_contiguous() and torch.equal(planes, images)
    again = channels_last(planes)
    assert again.stride() == images.stride() and torch.equal(again, images)


def check_dense(pick):
    inputs, units = 32 * pick([1, 3, 16, 50]), pick(range(1, 30))
    tensors = noise(pick(range(1, 30)), inputs), noise(units, inputs), pick([None, noise(units)])
    compare(linear, functional.linear, *tensors)


CHECKS = {
    "conv": check_conv,
    "wide": check_wide,
    "direct": check_direct,
    "depthwise": check_depthwise,
    "tail": check_tail,
    "pool": check_pool,
    "lrn": check_lrn,
    "norm": check_batch_norm,
    "channels": check_channels,
    "layouts": check_layouts,
    "dense": check_dense,
}


def run_check(name, seed):
    torch.manual_seed(seed)
    CHECKS[name](random.Random(seed).choice)
