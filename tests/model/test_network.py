import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import torchcorn
from torchcorn.model.preprocess import FitImages
from torchcorn.records.photos import Resize, load_photo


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


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("size", [(120, 200), (201, 90), (12, 20)])
def test_torch_resizing_stays_close_to_pillows(tmp_path, fit, size, channels):
    noise = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    photo = Image.fromarray(noise).resize(size).filter(ImageFilter.GaussianBlur(2))
    photo.save(tmp_path / "photo.png")
    resize = Resize(24, 32, channels, fit)
    fitted = FitImages((24, 32, channels), resize)(torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None])
    difference = fitted[0].permute(1, 2, 0).numpy().astype(int) - load_photo(tmp_path / "photo.png", resize)
    assert np.abs(difference).mean() < (2 if fit == "crop" else 0.5)


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "bicubic"])
def test_torch_resizing_follows_the_stored_filter(tmp_path, name):
    pixels = np.random.default_rng(0).integers(60, 196, size=(48, 72, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    resize = Resize(16, 24, filter=name)
    fitted = FitImages((16, 24, 3), resize)(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    np.testing.assert_allclose(fitted[0].permute(1, 2, 0).int(), load_photo(tmp_path / "photo.png", resize), atol=1)
