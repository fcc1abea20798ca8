"""An accelerated module computes what the module computes, whatever its Python does."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.kernels.references import assert_close
from torchcorn.errors import InputError
from torchcorn.kernels import memory
from torchcorn.kernels.accelerate import accelerate
from torchcorn.kernels.live.choices import onednn_wins
from torchcorn.kernels.lrn import stock_lrn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(count=3):
    return torch.randn(count, 16, 9, 10)


def kernels_used(model, *inputs):
    with torch.profiler.profile(acc_events=True) as profile:
        model(*inputs)
    ours = ("_ConvBlock", "_Convolution", "_MaxPool", "_Normalise", "_BatchNorm", "_Linear")
    return [event.name for event in profile.events() if event.name in ours]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
        self.dense = nn.Linear(16, 4)

    def forward(self, x):
        return self.dense(self.relu(self.norm(self.conv(x)) + x).mean((2, 3)))


class Written(Small):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.numpy() ** 3)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * torch.from_numpy(ctx.saved_tensors[0].numpy() ** 2)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def scripted(x: torch.Tensor):
    return x.view(len(x), -1).tanh()


def held_intermediates(m, x):
    first = m.conv(x)
    second = first.relu()
    return functional.max_pool2d(second, 2).mean() * first + second


def in_place_through_an_alias(m, x):
    alias = y = m.norm(m.conv(x))
    earlier = y.relu()
    y += x
    functional.relu(y, inplace=True)
    return alias * earlier.sin()


def term_changed_afterwards(m, x):
    term = x * 2
    y = m.conv(x) + term
    term[:, 3] = 7
    return y


def waiting_term_changed_afterwards(m, x):
    term = m.conv(x * 2)
    y = m.conv(x)
    y += term
    return m.conv(y) + term.relu_()


def weight_changed_afterwards(m, x):
    y = m.conv(x.detach())
    m.conv.weight.data.mul_(2)
    return y


def written_through_a_view(m, x):
    y = m.conv(x) * 2
    y.flatten(1)[:, :40] = 0
    return y.view(len(x), -1)


def unused_batch_norm(m, x):
    m.norm(m.conv(x))
    return m.conv(x)


def statistics_changed_afterwards(m, x):
    with torch.no_grad():
        y = m.norm.eval()(m.conv(x))
        m.norm.train()(x)
    return x * y


def grad_switched_off(m, x):
    y = m.conv(x)
    with torch.no_grad():
        scale = y.relu().mean()
    with torch.inference_mode():
        m.seen = m.conv(x).relu()
    return y * scale


def side_effects(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    m.seen = m.conv(x).relu()
    return m.conv(x) * m.calls if m.seen.mean() > 0 else -x


PROGRAMS = {
    "plain": Small.forward,
    "pools": lambda m, x: functional.max_pool2d(functional.max_pool2d(m.conv(x).relu_(), 2, ceil_mode=True), 3, 2, 1),
    "padded_pool": lambda m, x: functional.max_pool2d(functional.pad(m.conv(x), (0, 1, 1, 1), value=-torch.inf), 3, 2),
    "padded_conv": lambda m, x: functional.conv2d(functional.pad(m.conv(x), (0, 1, 0, 1)), m.conv.weight, stride=2),
    "lrn": lambda m, x: stock_lrn(m.conv(x), 2, 1.0, 0.1, 0.75).view(-1),
    "sum_of_itself": lambda m, x: (y := m.conv(x)) + y,
    "joined": lambda m, x: torch.cat([m.conv(x), x, m.norm(x)], 1).sigmoid(),
    "gated": lambda m, x: (y := m.conv(x)).mean((2, 3), keepdim=True).sigmoid() * y,
    "averaged": lambda m, x: functional.avg_pool2d(functional.avg_pool2d(m.conv(x), 3, 1, 1), 2, ceil_mode=True),
    "activations": lambda m, x: functional.silu(m.norm(m.conv(functional.relu6(m.norm(x * 9)))) + x, inplace=True),
    "dropout": lambda m, x: functional.dropout(m.conv(x).relu() * 2, 0.5) + torch.rand_like(m.conv(x)),
    "own_function": lambda m, x: Cube.apply(m.norm(m.conv(x)).relu()),
    "own_function_in_place": lambda m, x: m.conv(DoubleInPlace.apply(m.conv(x))),
    "scripted": lambda m, x: torch.jit.script(scripted)(m.conv(x).relu()),
    "checkpointed": lambda m, x: checkpoint(lambda y: m.conv(y).relu(), m.conv(x), use_reentrant=False),
    "reentrant": lambda m, x: checkpoint(lambda y: m.conv(y).relu(), m.conv(x), use_reentrant=True),
    "mapped": lambda m, x: torch.vmap(torch.sin)(m.conv(x)),
    **{
        program.__name__: program
        for program in (
            *(held_intermediates, in_place_through_an_alias, term_changed_afterwards, weight_changed_afterwards),
            *(written_through_a_view, unused_batch_norm, statistics_changed_afterwards, grad_switched_off),
            *(side_effects, waiting_term_changed_afterwards),
        )
    },
}


def outcome(model, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    output = model(x)
    if torch.is_grad_enabled():
        output.backward(torch.randn(output.shape))
    gradients = {name: tensor.grad for name, tensor in [("x", x), *model.named_parameters()] if tensor.grad is not None}
    return {"output": output, "seen": getattr(model, "seen", x), **model.state_dict()}, gradients


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("way", ["training", "frozen", "prediction", "inference", "channels_last"])
def test_programs_give_what_stock_torch_gives(name, way):
    stock, x = Written(PROGRAMS[name]).train(way in ("training", "channels_last")), images()
    x = x.contiguous(memory_format=torch.channels_last) if way == "channels_last" else x
    if way == "channels_last" and name in ("lrn", "scripted", "written_through_a_view"):
        x = x.contiguous()  # Stock torch refuses their views.
    fast = accelerate(copy.deepcopy(stock), "fused")
    with {"prediction": torch.no_grad, "inference": torch.inference_mode}.get(way, torch.enable_grad)():
        found, expected = outcome(fast, x), outcome(stock, x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-3)
    assert found[0]["output"].stride() == expected[0]["output"].stride()
    assert type(found[0]["seen"]) is torch.Tensor


def test_calls_fuse_unless_something_holds_what_lies_between():
    model = accelerate(nn.Sequential(nn.Conv2d(16, 16, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)), "fused")
    assert kernels_used(model, images()) == ["_ConvBlock"]
    seen, x = [], images()
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert kernels_used(model, x) == ["_ConvBlock", "_MaxPool"]
    (gradient,) = torch.autograd.grad(model(x).sum(), seen[-1])
    assert_close(seen[-1], model[0](x))
    assert gradient.sum() == (model(x) > 0).sum()


@pytest.mark.filterwarnings("ignore")
def test_backward_hooks_and_attributes_of_a_result():
    def program(m, x):
        y = m.conv(x)
        y.note = 2
        return m.relu(m.norm(y)).view(len(x), -1) * m.relu(torch.cat([y], 1)).view(len(x), -1) * y.note

    found, x = [], images()
    for model in (stock := Written(program), accelerate(copy.deepcopy(stock), "fused")):
        found.append(seen := [])
        for layer in model.children():
            layer.register_full_backward_hook(lambda module, *gradients, seen=seen: seen.append(gradients))
        outcome(model, x)
    assert len(found[0]) == 4
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-3)


def test_the_twin_shares_everything_and_leaves_the_module_on_stock_torch():
    model, x = Small(), images()
    fast = accelerate(model, "fused")
    assert isinstance(fast, Small) and repr(fast) == repr(model) and list(fast.state_dict()) == list(model.state_dict())
    assert kernels_used(fast, x) and not kernels_used(model, x) and not kernels_used(accelerate(fast, "stock"), x)
    model.eval().relu = nn.Tanh()
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    fast.label = "shared"
    assert model.label == "shared" and not fast.training
    assert_close(fast(x), model(x))
    assert fast.double()(x.double()).dtype == model.conv.weight.dtype == torch.float64


@pytest.mark.parametrize("plain", [Small, lambda: torch.fx.symbolic_trace(Small())], ids=["module", "graph"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_accelerated_and_separate(plain, duplicate):
    fast, x = accelerate(plain(), "fused"), images()
    other = duplicate(fast)
    assert torch.equal(other(x), fast(x)) and other.conv.weight is not fast.conv.weight
    assert kernels_used(other, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model)),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["fx", "fx_child", "script", "trace", "export", "compile"],
)
def test_captures_hold_stock_operators(capture):
    model, x = Small().eval(), images()
    captured = capture(accelerate(model, "fused"), images())
    assert_close(captured(x), model(x))
    assert not kernels_used(captured, x)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_child():
    model, x = Small().eval(), images()
    expected = model(x)
    model.relu = torch.compile(model.relu, backend="eager")
    assert_close(accelerate(model, "fused")(x), expected)


def test_autocast_takes_stock_torch():
    model, x = Small().eval(), images()
    with torch.autocast("cpu"):
        assert torch.equal(accelerate(model, "fused")(x), model(x))


def test_mistakes_are_reported():
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(Small(), "fused")(images()[:, :15])
    with pytest.raises(RuntimeError, match="data pointer"), torch.no_grad():
        accelerate(Written(lambda m, x: torch.utils.dlpack.to_dlpack(m.conv(x))), "fused")(images())
    with pytest.raises(InputError, match="fused"):
        accelerate(Small(), "fast")
    with pytest.raises(InputError, match="Module"):
        accelerate(torch.relu)


def test_auto_leaves_small_jobs_to_stock_torch(threads):
    threads(1)
    model = accelerate(nn.Sequential(nn.Conv2d(3, 64, 5), nn.ReLU()))
    assert not kernels_used(model, torch.randn(2, 3, 20, 20))
    assert kernels_used(model, torch.randn(8, 3, 40, 40))
    with torch.no_grad():
        assert not kernels_used(model, torch.randn(8, 3, 40, 40))
        assert kernels_used(model, torch.randn(24, 3, 40, 40))
    many_thin_layers = nn.Sequential(*model, nn.Conv2d(64, 4, 1), *(nn.Conv2d(4, 4, 1) for _ in range(20)))
    assert not kernels_used(accelerate(many_thin_layers), torch.randn(8, 3, 40, 40))
    assert type(accelerate(nn.Linear(3, 4))) is nn.Linear


@pytest.mark.skipif(not onednn_wins(10**6, 100), reason="for CPUs with AVX-512")
def test_a_wide_network_without_convolutions_matches_float64_on_onednn(threads):
    threads(1)
    model = nn.Sequential(nn.Linear(301, 450), nn.Tanh(), nn.Linear(450, 333, bias=False), nn.Linear(333, 3))
    fast, exact, x = accelerate(model), copy.deepcopy(model).double(), torch.randn(301, 140).T[::2]

    def results(network, inputs):
        outputs = network(inputs.requires_grad_())
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *network.parameters()])

    assert (kernels_used(fast, x), kernels_used(fast, x[:20])) == (["_Linear"] * 2, [])
    for ours, expected in zip(results(fast, x.detach()), results(exact, x.double()), strict=True):
        assert_close(ours, expected)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(x[:, 1:])


def test_one_photo_never_imports_numba():
    script = """
import sys, torch, torchcorn
with torch.no_grad():
    torchcorn.build_model("corn-tutorial", 10)(torch.zeros(1, 3, 128, 128, dtype=torch.uint8))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_very_deep_prediction_holds_few_tensors():
    def residuals(m, x):
        for _ in range(700):
            x = m.conv(x).add_(x)
        return x

    model, x = Written(residuals), torch.randn(2, 16, 24, 24)
    model.conv.weight.data.mul_(1e-3)
    with torch.no_grad():
        memory.release()
        start = memory.empty(1 << 20).data_ptr()
        with mock.patch.object(memory, "_allocate", partial(note_end, ends := [], memory._allocate)):
            assert_close(accelerate(model, "fused")(x), model(x), 2e-4)
    assert max(ends) - start < 3e6


def note_end(ends, allocate, size):
    block = allocate(size)
    ends.append(block.ctypes.data + size)
    return block
