"""Recipes on the real data that they are meant for."""

import pytest
import torch
from torchvision.io import decode_image

import torchcorn


def test_mnist_softmax_reaches_its_published_accuracy(shared_data, tmp_path):
    result = torchcorn.train("mnist-softmax", shared_data / "mnist", tmp_path)
    assert result["test"]["count"] == 10_000
    assert result["test"]["accuracy"] == pytest.approx(0.911, abs=0.015)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_corn_learns_the_varieties_and_its_export_agrees_on_full_size_photos(shared_data, tmp_path):
    photos = shared_data / "corn-varieties"
    assert torchcorn.train("corn", photos, tmp_path)["test"]["accuracy"] >= 0.99
    model, rows = torch.jit.load(torchcorn.export(tmp_path, tmp_path / "model.pt")), torchcorn.predict(tmp_path, photos)
    agreed = sum(model.classes[model(decode_image(row["file"], "RGB")[None]).argmax()] == row["class"] for row in rows)
    print(f"The export agrees on {agreed} of {len(rows)} photos.")
    assert agreed >= 0.995 * len(rows)
