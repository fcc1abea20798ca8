import copy
import io
import pickle

import pytest
import torch
from torch import nn

import torchcorn
from tests.networks import EVERY_KIND, NETWORKS, layer, write_recipe
from torchcorn.recipe.layers import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def build(tmp_path):
    return lambda layers, *overrides: torchcorn.build_model(
        write_recipe(tmp_path / "recipe.toml", layers), 3, overrides=overrides
    )


def saved_script(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_the_test_network_has_every_kind():
    assert {each["type"] for each in EVERY_KIND} == KINDS.keys() - {"backbone"}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_survives_torchs_own_tools(build, name, training):
    model = build(NETWORKS[name], "input.crop=[12, 14]", "input.standardise=true").double().train(training)
    pixels = torch.randint(256, (4, 3, 12, 14), dtype=torch.uint8)
    tools = [torch.fx.symbolic_trace, saved_script, lambda each: pickle.loads(pickle.dumps(each))]
    if name == "resnet":
        tools.append(lambda each: torch.compile(each, backend="eager", fullgraph=True))

    def outcome(tool):
        own = copy.deepcopy(model)
        changed = tool(own)
        torch.manual_seed(0)
        outputs = changed(pixels)
        holder = own if hasattr(changed, "_orig_mod") else changed
        return outputs, {key: value for key, value in holder.state_dict().items() if "running" in key}

    expected = outcome(lambda each: each)
    for tool in tools:
        torch.testing.assert_close(outcome(tool), expected, rtol=1e-9, atol=1e-9)


def test_a_residual_block_is_what_one_would_write(build):
    model = build(
        [
            layer("conv", "a", kernel=3),
            layer("relu"),
            layer("sum", inputs=["relu1", "input"]),
            layer("global_pool"),
        ]
    )
    x = torch.randn(2, 3, 12, 14)
    torch.testing.assert_close(model(x), (model.a(x).relu() + x).mean((2, 3)))


def test_children_can_be_replaced_and_added(build):
    model = build([layer("relu"), layer("relu"), layer("global_pool")])
    model.relu1 = model.relu2 = nn.Sigmoid()
    model.spare = nn.Linear(1, 1)
    x = torch.randn(2, 3, 12, 14)
    torch.testing.assert_close(model(x), x.sigmoid().sigmoid().mean((2, 3)))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("relu", "a"), layer("relu", "a")], "Two layers are named a"),
        ([layer("relu", "relu2"), layer("relu")], "Two layers are named relu2"),
        ([layer("relu", "a.b")], "cannot name a layer"),
        ([layer("relu", "x\n")], "cannot name a layer"),
        ([layer("relu", "forward")], "cannot be named forward"),
        ([layer("relu", inputs=["dense1"])], "not among the layers before it"),
        ([layer("relu"), layer("tanh", inputs=["input"])], "No layer reads relu1"),
        ([layer("sum")], "joins two or more"),
        ([layer("relu"), layer("tanh", inputs=["input", "relu1"])], "takes one input"),
        ([layer("max_pool"), layer("sum", inputs=["input", "max_pool1"])], "cannot join 12x14x3 and 6x7x3"),
        ([layer("flatten"), layer("concat", inputs=["input", "flatten1"])], "cannot join"),
        ([layer("conv", channels=4, kernel=1, groups=2)], "must divide"),
        ([layer("conv", kernel=1)], "conv1 needs `channels`"),
        ([layer("crop", rows=[6, 6])], "leaves nothing"),
        ([layer("pad", rows=[12, 0], mode="reflect")], "mirrors more"),
        ([layer("scale", factor=[1, 2])], "2 constants for 3 channels"),
        ([layer("max_pool", kernel=100_000)], "the limit is 2,048"),
        ([layer("pad", rows=[0, 10**6], columns=[0, 10**6]), layer("global_pool")], "values for each image"),
    ],
)
def test_a_network_that_cannot_be_built_says_why(build, layers, message):
    with pytest.raises(torchcorn.InputError, match=message):
        build([*layers, layer("dense")])
