"""Whatever the kernels cannot do goes to stock torch by itself."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from tests.kernels.references import assert_close, leaves, noise, ran_kernel
from torchcorn.kernels.batch_norm import batch_norm
from torchcorn.kernels.conv import conv_block
from torchcorn.kernels.dense import linear
from torchcorn.kernels.lrn import local_response_norm
from torchcorn.kernels.pool import max_pool


class Chain(torch.nn.Module):
    """Every operator, with one weight used twice. In float64 it is stock torch."""

    def forward(self, images, weight, dense):
        x = conv_block(conv_block(images, weight, relu=True, pool="same"), weight)
        x = local_response_norm(max_pool(x, 3, 2), 2, 1.0, 0.1, 0.75)
        running = x.new_zeros(16), x.new_ones(16)
        x = batch_norm(x, *running, dense[0, :16], dense[1, :16], momentum=0.1, epsilon=1e-3, relu=True)
        return linear(x.flatten(1), dense)


chain = Chain()


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return noise(4, 16, 8, 8), 0.1 * noise(16, 16, 3, 3), noise(3, 64)


def assert_as_in_float64(function, tensors):
    assert_close(function(*leaves(tensors)), function(*leaves(tensors, torch.float64)), 2e-4)


def test_only_float32_takes_the_kernels(tensors):
    assert ran_kernel(chain(*leaves(tensors)))
    assert not ran_kernel(chain(*leaves(tensors, torch.float64)))
    assert not ran_kernel(chain(*leaves(tensors, torch.bfloat16)))
    assert chain(*(tensor.to("meta") for tensor in tensors)).shape == (4, 3)
    with torch.autocast("cpu"):
        assert conv_block(*tensors[:2]).dtype == torch.bfloat16


def test_second_derivatives(tensors):
    def penalty_gradient(*inputs):
        gradients = torch.autograd.grad(chain(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs[1])[0]

    assert_as_in_float64(penalty_gradient, tensors)


def test_batched_gradients(tensors):
    def jacobian(images, *weights):
        return torch.autograd.functional.jacobian(lambda x: chain(x, *weights), images, vectorize=True)

    assert_as_in_float64(jacobian, tensors)


def test_function_transforms(tensors):
    assert_as_in_float64(torch.func.grad(lambda *inputs: chain(*inputs).sum()), tensors)
    assert_as_in_float64(lambda images, weight, _: torch.vmap(conv_block, (0, None))(images[:, None], weight), tensors)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode(tensors):
    def tangent(images, *weights):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(chain(forward_ad.make_dual(images, images.square()), *weights)).tangent

    assert_as_in_float64(tangent, tensors)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        lambda tensors: torch.jit.trace(chain, tensors),
        lambda tensors: torch.export.export(chain, tensors).module(),
        lambda tensors: torch.compile(chain, backend="eager", fullgraph=True),
    ],
    ids=["trace", "export", "compile"],
)
def test_captured_graphs_hold_stock_operators(tensors, capture):
    inputs = leaves([noise(4, 16, 8, 8), *tensors[1:]])
    output = capture(tensors)(*inputs)
    assert not ran_kernel(output)
    assert_close(output, chain(*leaves(inputs, torch.float64)), 2e-4)


def test_shapes_without_a_kernel(tensors):
    images, weight = tensors[0], noise(4, 16, 1, 7)
    assert torch.equal(conv_block(images, weight), functional.conv2d(images, weight, padding="same"))
    assert conv_block(images[:0], tensors[1]).shape == (0, 16, 8, 8)
    assert_close(local_response_norm(images, 2, 1.0, 0.1, 0.5), functional.local_response_norm(images, 5, 0.5, 0.5))


def test_wrong_shapes_are_errors(tensors):
    images, weight, dense = tensors
    for call in (
        lambda: conv_block(images[:, :15], weight),
        lambda: conv_block(images, weight, noise(3)),
        lambda: conv_block(images[:, :, :2], weight, padding="valid"),
        lambda: max_pool(images, 9, 1, "valid"),
        lambda: linear(noise(2, 32), dense),
        lambda: batch_norm(images, *[noise(8)] * 4, momentum=0.1, epsilon=1e-5),
    ):
        with pytest.raises(RuntimeError):
            call()


def test_outputs_may_change_in_place_but_saved_inputs_may_not(tensors):
    images, weight, _ = leaves(tensors)
    conv_block(images, weight).relu_().sum().backward()
    output = conv_block(images, weight)
    images.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()
