"""timm's networks on every kernel that they can take."""

import copy

import pytest
import torch

from tests.kernels.references import assert_close, ran_kernel
from torchcorn.kernels.accelerate import accelerate

OTHERS = [
    *("resnet18", "densenet121", "efficientnet_b0", "vit_tiny_patch16_224", "convnext_atto", "regnety_002"),
    *("mobilenetv2_050", "ghostnet_050", "mobilevit_xxs", "resnext26ts", "poolformerv2_s12", "repvgg_a0"),
    *("tf_efficientnet_lite0", "inception_v3"),
]


def network(name, size):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=10, **{"img_size": size} if name.startswith("vit") else {})


def step(model, images):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(images)
    output.backward(torch.randn(output.shape).to(output.dtype))
    return output, torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
@pytest.mark.parametrize(("count", "size"), [(1, 160), (5, 96)])
def test_outputs_gradients_and_statistics_match_stock_torch(name, count, size):
    stock = network(name, size)
    fast, images = accelerate(copy.deepcopy(stock), "fused"), torch.randn(count, 3, size, size)
    (output, gradient), (expected, expected_gradient) = step(fast, images), step(stock, images)
    assert ran_kernel(output)
    assert_close(output, expected, 1e-3)
    assert (gradient - expected_gradient).norm() <= 0.1 * expected_gradient.norm()
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)
    fast.load_state_dict(stock.state_dict())
    with torch.no_grad():
        assert_close(fast.eval()(images), stock.eval()(images), 1e-4)


def test_changed_weights_are_always_seen():
    stock, images = network("test_resnet", 32).eval(), torch.randn(2, 3, 32, 32)
    fast, earlier = accelerate(stock, "fused"), copy.deepcopy(stock.state_dict())
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.05, fused=True)
    for change in (
        lambda: [tensor.data.add_(0.01) for tensor in (*stock.parameters(), stock.bn1.running_mean)],
        lambda: (step(fast, images), optimizer.step()),
        lambda: stock.load_state_dict(earlier),
    ):
        before = torch.no_grad()(fast)(images)
        change()
        with torch.no_grad():
            assert not torch.allclose(stock(images), before, atol=1e-3)
            assert_close(fast(images), stock(images), 1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_a_restored_model_goes_on_with_the_same_bits(name, threads):
    def train(model, batches):
        for images in batches:
            step(model, images)
            torch.optim.SGD(model.parameters(), 0.01).step()
        return model.state_dict()

    threads(2)
    first, second = (accelerate(network(name, 40), "fused") for _ in range(2))
    batches = torch.randn(3, 3, 3, 40, 40)
    second.load_state_dict(train(first, batches[:1]))
    torch.testing.assert_close(train(first, batches[1:]), train(second, batches[1:]), rtol=0, atol=0)
