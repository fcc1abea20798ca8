import copy
import subprocess
import sys

import pytest
import torch

from tests.kernels.references import assert_close
from torchcorn.model.build import build_model

EVERY_KIND = """model.layers=[
    {type="conv", channels=16, kernel=3, bias=false}, {type="max_pool"}, {type="batch_norm"}, {type="relu"},
    {type="conv", channels=24, kernel=5, padding="valid"}, {type="max_pool", padding="valid"}, {type="relu"},
    {type="conv", channels=16, kernel=[1, 3]}, {type="relu"}, {type="lrn", radius=2, alpha=0.1, beta=0.75},
    {type="conv", channels=16, kernel=3, stride=2}, {type="max_pool", kernel=[1, 2], stride=1},
    {type="conv", channels=16, kernel=3}, {type="relu"}, {type="max_pool", kernel=3},
    {type="global_pool"}, {type="dense", units=32}, {type="batch_norm"}, {type="dropout", keep=0.5}, {type="dense"},
]"""


def network(kernels, *overrides, recipe="corn-tutorial", shape=(41, 38, 3)):
    torch.manual_seed(0)
    return build_model(recipe, 3, shape, [f"train.kernels={kernels}", *overrides])


def pixels(count, shape=(41, 38, 3)):
    return torch.randint(256, (count, *shape), dtype=torch.uint8).permute(0, 3, 1, 2)


def kernels_used(model, images):
    with torch.profiler.profile(acc_events=True) as profile:
        model(images)
    ours = ("_ConvBlock", "_MaxPool", "_Normalise", "_BatchNorm", "_Linear")
    return [event.name for event in profile.events() if event.name in ours]


def test_fused_layers_give_the_stock_outputs_gradients_and_statistics():
    fused, stock = network("fused", EVERY_KIND), network("stock", EVERY_KIND).double()
    images, masks = pixels(6), {"dropout1": torch.rand(6, 32) < 0.5}
    outputs = [model(images, masks) for model in (fused, stock)]
    assert_close(*outputs, 2e-4)
    for output in outputs:
        output.square().sum().backward()
    gradients = [torch.cat([weight.grad.flatten() for weight in model.parameters()]) for model in (fused, stock)]
    assert_close(*gradients, 1e-3)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), check_dtype=False)
    assert_close(fused.eval()(images), stock.eval()(images), 2e-4)


def test_the_mode_chooses_the_path():
    expected = ["_ConvBlock", "_BatchNorm", "_ConvBlock", "_Normalise", "_ConvBlock", "_MaxPool", "_Linear"]
    assert kernels_used(network("fused", EVERY_KIND), pixels(2))[:7] == expected
    assert kernels_used(network("stock"), pixels(8)) == []
    assert kernels_used(network("auto"), pixels(8)) == ["_ConvBlock", "_ConvBlock", "_Linear"]


def test_auto_leaves_small_jobs_to_stock_torch():
    assert kernels_used(network("auto", EVERY_KIND), pixels(2)) == []
    with torch.no_grad():
        assert kernels_used(network("auto"), pixels(8)) == []
        assert "_ConvBlock" in kernels_used(network("auto"), pixels(16))


def test_one_photo_never_imports_numba():
    script = """
import sys, torch, torchcorn
with torch.no_grad():
    torchcorn.build_model("corn-tutorial", 10)(torch.zeros(1, 3, 128, 128, dtype=torch.uint8))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_hooked_and_replaced_layers_run_themselves():
    model, seen = network("fused").eval(), []
    model.relu1.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    model.relu2 = torch.nn.Tanh()
    stock, images = copy.deepcopy(model), pixels(2)
    stock.kernels = "stock"
    output = model(images)
    assert seen == [(2, 64, 41, 38)]
    assert_close(output, stock(images), 2e-4)


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = network("fused", EVERY_KIND)
    model.batch_norm1.eval()
    model(pixels(4))
    assert not model.batch_norm1.running_mean.any()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_stock_operators():
    model, images = network("fused").eval(), pixels(2)
    traced = torch.jit.trace(model, pixels(3))
    assert "PythonOp" not in str(traced.inlined_graph)
    assert_close(traced(images), model(images), 2e-4)
