import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.networks import MOBILENET, RESNET
from torchcorn import CheckFailed, InputError, import_tf
from torchcorn.data.batches import Batch
from torchcorn.exporting.tf1 import export_tf
from torchcorn.model.predictor import predictor_from
from torchcorn.recipe.files import load_recipe
from torchcorn.recipe.settings import Recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.folder import open_checkpoint
from torchcorn.tf_files.bundle import read_bundle, write_bundle
from torchcorn.training.state import initial_checkpoint, restore_state
from torchcorn.training.step import train_step

CARD = ModelCard(classes=("a", "b", "c"), shape=(12, 12, 3), resize=Resize(12, 12))
PIXELS = torch.randint(256, (6, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 2, 1, 0])


def branching(layers):
    return msgspec.convert({"input": {"range": [-1, 1]}, "model": {"layers": layers}}, Recipe)


RECIPES = {
    "resnet": (branching(RESNET), "optimizer.type=sgd", "optimizer.momentum=0.9", "average.decay=0.9"),
    "mobilenet": (branching(MOBILENET), "optimizer.type=rmsprop", "optimizer.centered=true"),
    "corn-tutorial": ("corn-tutorial", "optimizer.learning_rate=0.001", "model.layers.dropout1.keep=1"),
    "mnist-softmax": ("mnist-softmax",),
    "mnist-feed": ("mnist-feed",),
    "mnist-mlp": ("mnist-mlp",),
    "cifar10-tutorial": ("cifar10-tutorial", "input.crop=8"),
    "values": ("mnist-mlp", "model.task=regression", "optimizer.learning_rate=0.001"),
}


def advance(checkpoint, steps):
    state = restore_state(checkpoint)
    pixels = PIXELS[..., 2:10, 2:10] if checkpoint.info.recipe.input.crop else PIXELS
    for _ in range(steps):
        train_step(state, Batch(pixels, LABELS, 6))
    return state.checkpoint()


def trained(name, *overrides, steps=6):
    recipe = load_recipe(name, [*overrides, "train.kernels=stock"])
    values = replace(CARD, task="regression", classes=(), value_mean=20.0, value_std=6.0)
    card = values if recipe.model.task == "regression" else CARD
    return advance(initial_checkpoint(RunInfo(recipe=recipe, card=card)), steps)


@pytest.fixture(scope="module")
def restored(run_script, tmp_path_factory):
    """Our checkpoint, and what the original's graph computed after restoring its export."""
    root, checkpoints = tmp_path_factory.mktemp("exports"), {name: trained(*recipe) for name, recipe in RECIPES.items()}
    for name, checkpoint in checkpoints.items():
        export_tf(checkpoint, root / name)
        np.save(root / name / "pixels.npy", PIXELS.movedim(1, -1).numpy())
    run_script("restore", root)
    return {name: (checkpoint, np.load(root / name / "restored.npz")) for name, checkpoint in checkpoints.items()}


@pytest.mark.parametrize("name", RECIPES)
def test_the_original_graphs_restore_it_and_give_the_same_logits(restored, name):
    checkpoint, theirs = restored[name]
    for weights in {"raw", "ema"} & set(theirs):
        np.testing.assert_allclose(predictor_from(checkpoint, weights)(PIXELS), theirs[weights], rtol=1e-5, atol=1e-5)
    assert theirs["step"] == (-1 if name in ("mnist-softmax", "values") else 6)


def test_tensorflow_trains_on_as_we_would(restored):
    checkpoint, theirs = restored["corn-tutorial"]
    ours = predictor_from(advance(checkpoint, 1), "raw")(PIXELS)
    assert np.abs(theirs["trained_on"] - theirs["raw"]).max() > 0.01
    np.testing.assert_allclose(ours, theirs["trained_on"], atol=1e-4)


def test_an_import_exports_as_it_came(cli, golden, tmp_path):
    import_tf(golden, tmp_path / "run", pixel_range=(-0.5, 0.5))
    cli("export", tmp_path / "run", tmp_path / "out", "--format", "tf1")
    ours, theirs = read_bundle(tmp_path / "out" / "model-10"), read_bundle(golden / "model-10")
    assert {name: value.dtype for name, value in ours.items()} == {name: value.dtype for name, value in theirs.items()}
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-6 if name.endswith("_power") else 0)
    assert (tmp_path / "out" / "checkpoint").read_text() == (golden / "checkpoint").read_text()
    assert len(list((tmp_path / "out").iterdir())) == 3


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("optimizer", [["optimizer.type=adam"], ["optimizer.type=sgd", "optimizer.momentum=0.9"]])
def test_a_recipe_without_names_goes_out_and_comes_back(tmp_path, optimizer, steps):
    checkpoint = trained("corn", "data.size=12", "model.layers.dropout1.keep=1", *optimizer, steps=steps)
    import_tf(export_tf(checkpoint, tmp_path / "out"), tmp_path / "run", checkpoint.info.recipe)
    back, checkpoint = advance(open_checkpoint(tmp_path / "run"), 1), advance(checkpoint, 1)
    assert back.step == steps + 1
    for group in ("weights", "averages", "optimizer"):
        ours, theirs = (
            {key: value for key, value in getattr(each, group).items() if not key.endswith("num_batches_tracked")}
            for each in (back, checkpoint)  # TensorFlow keeps no such count.
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("out", "prefix"),
    [("folder", "folder/model-6"), ("a/corn.ckpt", "a/corn.ckpt"), ("model-20", "model-20"), ("m.index", "m")],
)
def test_out_is_a_folder_or_a_prefix(tmp_path, out, prefix):
    assert export_tf(trained("mnist-softmax"), tmp_path / out) == tmp_path / prefix
    assert read_bundle(tmp_path / prefix)["global_step"] == 6


def test_a_faulty_write_leaves_the_earlier_export(tmp_path, monkeypatch):
    export_tf(trained("mnist-softmax"), tmp_path / "model.ckpt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def faulty(prefix, tensors):
        write_bundle(prefix, tensors | {"Variable": -tensors["Variable"]})

    monkeypatch.setattr("torchcorn.exporting.tf1.write_bundle", faulty)
    with pytest.raises(CheckFailed):
        export_tf(trained("mnist-softmax", steps=1), tmp_path / "model.ckpt")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_refusals(golden, tmp_path):
    original = Path(shutil.copytree(golden, tmp_path / "original"))
    with pytest.raises(InputError, match="TensorFlow itself saved"):
        export_tf(trained("mnist-softmax", steps=10), original)
    with pytest.raises(InputError, match="must be distinct"):
        export_tf(trained("mnist-mlp", "model.layers.dense2.tf_names=[Variable, b]"), tmp_path)
