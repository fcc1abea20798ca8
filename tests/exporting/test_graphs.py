"""Captured graphs, their faster forms and their blueprints, against the module in float64."""

import copy

import msgspec
import pytest
import torch
from torch import nn

from tests.exporting.serving import assert_near, noise
from torchcorn.exporting.blueprint import Blueprint, FollowBlueprint, Step, blueprint_of
from torchcorn.exporting.capture import capture
from torchcorn.exporting.rewrites import RowWinograd, images_per_piece, streamlined
from torchcorn.kernels.accelerate import accelerate
from torchcorn.kernels.lrn import stock_lrn


class Awkward(nn.Module):
    """What a rewrite could get wrong: changes in place, shared layers, values read twice, and views."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 64, 3, padding="same"), nn.Conv2d(64, 64, 5, padding=2, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(64, affine=index != 1) for index in range(3))
        self.gain, self.head = nn.Parameter(torch.randn(64, 1, 1)), nn.Linear(64 * 4 * 4, 5)
        for norm in self.norms:
            norm.running_mean.normal_(std=0.1), norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        x = self.first(images.to(self.gain.dtype) / 255)
        x = self.norms[0](x) + x
        x[:, :5] *= -1
        y = self.norms[1](self.shared(x)).relu_()
        y += torch.relu(self.norms[2](self.shared(y)) * self.gain)
        canvas = torch.zeros(len(self.gain), 1, 1, dtype=x.dtype) + torch.ones(x.shape[0], 1, 1, 1, device=x.device)
        y = nn.functional.max_pool2d((y - canvas).relu(), 2)
        y = nn.functional.pad(stock_lrn(y, 2, 1.0, 0.1, 0.75), (0, 1, 0, 1), value=-torch.inf)
        return self.head(nn.functional.max_pool2d(y, 4).contiguous().view(x.shape[0], -1))


@pytest.fixture(scope="module")
def awkward():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module, images = Awkward().eval().requires_grad_(False), noise(3, 3, 32, 32)
        return capture(module, images[:2].clone()), images, copy.deepcopy(module).double()(images)


def test_each_form_of_a_graph_gives_the_modules_outputs(awkward):
    graph, images, expected = awkward
    fast = streamlined(graph, winograd=True)
    assert [str(node.target) for node in graph.graph.nodes].count("aten.batch_norm.default") == 1
    assert sum(isinstance(part, RowWinograd) for part in fast.modules()) == 2
    stored = msgspec.json.decode(msgspec.json.encode(blueprint_of(graph, {})), type=Blueprint)
    followed = FollowBlueprint(stored, {})
    for form in (graph, streamlined(graph), fast, followed, accelerate(followed, "fused")):
        assert_near(form(images), expected, 2e-5)
        assert_near(form(images[:1]), expected[:1], 2e-5)
    assert copy.deepcopy(fast).to("meta")(images.to("meta")).is_meta


def test_pieces_shrink_as_activations_grow():
    def piece(side):
        return images_per_piece(capture(nn.Conv2d(3, 64, 3, padding=1), torch.zeros(2, 3, side, side)))

    assert (piece(32), piece(200)) == (48, 1)


@pytest.mark.parametrize("size", [3, 5])
def test_winograd_matches_a_convolution_at_any_size_and_padding(size):
    generator = torch.Generator().manual_seed(size)
    for _ in range(20):
        count, channels, filters, rows, columns = torch.randint(1, 20, (5,), generator=generator).tolist()
        padding = torch.randint(4, (2,), generator=generator).tolist()
        x = torch.randn(count, channels, rows + size, columns + size, generator=generator)
        weight, bias = torch.randn(filters, channels, size, size, generator=generator), torch.ones(filters)
        expected = torch.conv2d(x.double(), weight.double(), bias.double(), padding=padding)
        layer = RowWinograd(weight, bias, padding)
        layer.least_pixels = 0
        assert_near(layer(x), expected, 4e-5)


def test_winograd_stands_aside_where_products_are_rounded():
    x, weight = noise(1, 32, 48, 48).float(), torch.linspace(-1, 1, 32 * 32 * 25).view(32, 32, 5, 5)
    layer = RowWinograd(weight, None, [2, 2])
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), torch.conv2d(x, weight, torch.zeros(32), padding=2))
    torch.set_float32_matmul_precision("medium")
    try:
        outputs = layer(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(outputs, torch.conv2d(x.double(), weight.double(), padding=2))


@pytest.mark.parametrize(
    "step", [Step("from_file.default", ["a"], {}), Step("__class__.mro", [], {}), Step("add", [{"torch": "load"}], {})]
)
def test_a_blueprint_may_only_calculate(step):
    with pytest.raises(ValueError, match="not allowed"):
        FollowBlueprint(Blueprint([], [step]), {})
