import copy
import pickle

import pytest
import torch

import torchcorn


def test_the_tutorial_network_has_the_originals_shapes_and_initial_values():
    torch.manual_seed(0)
    model = torchcorn.build_model("corn-tutorial", classes=10)
    shapes = [tuple(tensor.shape) for name, tensor in model.state_dict().items() if name.endswith("weight")]
    assert shapes == [(64, 3, 5, 5), (128, 64, 5, 5), (10, 131072), (10, 10)]
    weight = model.dense1.weight.detach()
    assert 0.199 < weight.abs().max() <= 0.2
    assert weight.std() == pytest.approx(0.1 * 0.87962566, rel=0.01)  # Of a normal cut at two deviations.
    assert (model.conv2.bias == 0.1).all()


def test_it_is_an_ordinary_module_that_takes_pixels_or_floats():
    model = torchcorn.build_model("corn-tutorial", ["a", "b"], shape=(9, 12, 1)).eval()
    pixels = torch.randint(256, (3, 1, 9, 12), dtype=torch.uint8)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(pixels / 255 - 0.5), model(pixels), atol=1e-4, rtol=1e-4)
    model.train()
    assert not torch.equal(model(pixels.repeat(9, 1, 1, 1)), model(pixels.repeat(9, 1, 1, 1)))


def test_a_backbone_gets_its_own_normalisation():
    overrides = ["model.layers.0.name=test_vit", "model.layers.0.pretrained=false", "data.size=32"]
    model = torchcorn.build_model("pretrained", 2, overrides=overrides).eval()
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(model(pixels), model.backbone1.net((pixels / 255 - 0.5) / 0.5))
    with pytest.raises(torchcorn.InputError, match="no model named resnet19"):
        torchcorn.build_model("pretrained", 2, overrides=["model.layers.0.name=resnet19"])
