"""Other people's models, where shared/data has them, against what TensorFlow gives: as runs and as plain source."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchcorn
from torchcorn import InputError, import_tf


def worst_gap(run, reference, as_source):
    pixels = torch.from_numpy(reference["pixels"]).movedim(-1, 1)
    if as_source:
        torchcorn.export(run, run / "model.py", weights="raw")
    model = runpy.run_path(str(run / "model.py"))["load"]() if as_source else torchcorn.load(run, weights="raw")
    ours = model(pixels).detach().numpy().reshape(len(pixels), -1)
    expected = reference["logits" if "logits" in reference and ours.shape[1] > 1 else "outputs"]
    return np.abs(ours - expected).max() / np.abs(expected).max()


def stated_models(shared_data, is_bare):
    index = json.loads((shared_data / "tf-models" / "index.json").read_text())
    return {name: stated for name, stated in index.items() if name.startswith("graph-") == is_bare}


@pytest.mark.slow
def test_trained_models_match_their_references(shared_data, tmp_path):
    gaps = {}
    for name, stated in stated_models(shared_data, False).items():
        reference, options = np.load(shared_data / "tf-models" / name / "reference.npz"), {}
        if stated.get("depends_on_batch"):
            options["data"] = tmp_path / f"{name}-photos"
            options["data"].mkdir()
            for number, pixels in enumerate(reference["pixels"]):
                Image.fromarray(pixels).save(options["data"] / f"{number}.png")
        if name == "checkpoint-captcha-kien":  # Its 1,080 inputs are no square.
            options["shape"] = stated["image_shape"]
        import_tf(shared_data / "tf-models" / stated["path"], tmp_path / name, pixel_range=(0, 1), **options)
        gaps[name] = max(worst_gap(tmp_path / name, reference, as_source) for as_source in (False, True))
    print(gaps)
    assert max(gaps.values()) < 1e-4, gaps


@pytest.mark.slow
def test_bare_graphs_match_tensorflow_on_random_weights(shared_data, tensorflow_python, tmp_path):
    script = Path(__file__).with_name("bare_graphs.py")
    subprocess.run([tensorflow_python, script, shared_data / "tf-models", tmp_path], check=True)
    gaps = {}
    for name, stated in stated_models(shared_data, True).items():
        import_tf(tmp_path / name, tmp_path / name / "run", pixel_range=(0, 1), input=stated["input"])
        reference = np.load(tmp_path / name / "reference.npz")
        gaps[name] = max(worst_gap(tmp_path / name / "run", reference, as_source) for as_source in (False, True))
    print(gaps)
    assert max(gaps.values()) < 1e-4, gaps


@pytest.mark.slow
@pytest.mark.parametrize(("name", "right"), [("pku_mlp_warmnova", 9784), ("lenet5_adam_andyknight", 9902)])
def test_mnist_alone_settles_how_published_checkpoints_were_fed(shared_data, tmp_path, name, right):
    source, data = shared_data / "tf1-checkpoints" / name, shared_data / "mnist"
    with pytest.raises(InputError, match="contradicts --pixel-range 0 255"):
        import_tf(source, tmp_path, pixel_range=(0, 255), data=data)
    import_tf(source, tmp_path, data=data)
    assert torchcorn.evaluate(tmp_path, data)["accuracy"] * 10_000 == pytest.approx(right, abs=1)
