import numpy as np
import pytest
import torch

from tests.networks import NETWORKS, layer, write_recipe
from torchcorn.comparing.twin.feeding import build_graph, tensorflow_batches
from torchcorn.comparing.twin.gradients import check_gradients
from torchcorn.comparing.twin.lockstep import hold_against, reference_steps
from torchcorn.comparing.twin.outcome import tensorflow_outcome
from torchcorn.kernels.native.tiles import winograd
from torchcorn.model.forms import joins, norms
from torchcorn.training.state import restore_state
from torchcorn.training.step import train_step

TRAINING = {"average": {"decay": 0.5}, "train": {"steps": 3, "batch_size": 5, "precision": "float64"}}


@pytest.fixture
def begin(prepare, tmp_path):
    return lambda layers, *overrides: prepare(*overrides, recipe=write_recipe(tmp_path / "r.toml", layers, **TRAINING))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("resnet", ["train.steps=22", "model.freeze=[a1*]"]),
        ("mobilenet", ["train.steps=22", "optimizer.type=rmsprop"]),
        ("every_kind", ["optimizer.type=sgd", "optimizer.learning_rate=0.01"]),
    ],
)
def test_networks_with_branches_agree_in_float64(tensorflow, begin, name, overrides):
    run = begin(NETWORKS[name], *overrides)
    found = hold_against(reference_steps(tensorflow, run), run)
    assert not found.partings, {name: gap for name, gap in found.by_layer.items() if gap > 1e-12}
    assert "moving statistics" in found.by_step


def test_every_kind_meets_tensorflows_own_float32_operations(tensorflow, begin):
    run = begin(NETWORKS["every_kind"], "train.precision=float32", "train.kernels=stock", "optimizer.type=sgd")
    theirs, state = tensorflow_outcome(tensorflow, run, None), restore_state(run.start)
    losses = [train_step(state, run.batches[step]).item() for step in range(2)]
    assert losses == pytest.approx(theirs.losses[:2], rel=1e-4)
    assert all(check.passed for check in check_gradients(tensorflow, run))


@pytest.mark.parametrize("seed", range(2))
def test_random_windows_and_resizes_agree(tensorflow, begin, seed):
    random, branches = np.random.default_rng(seed), []
    for kind in ["conv", "depthwise_conv", "max_pool", "average_pool", "resize"] * 4:
        kernel, stride, dilation, size = (random.integers(1, most, 2).tolist() for most in (6, 4, 3, 30))
        settings = {"kernel": kernel, "stride": stride, "padding": str(random.choice(["same", "same", "valid"]))}
        settings |= {"dilation": dilation} if "conv" in kind else {}
        settings |= {"channels": 6, "groups": int(random.choice([1, 3]))} if kind == "conv" else {}
        if kind == "resize":
            methods, aligns = ["bilinear", "nearest", "bicubic"], ["centres", "corners", "origin"]
            settings = {"size": size, "method": str(random.choice(methods)), "align": str(random.choice(aligns))}
        branches += [layer(kind, inputs=["conv1"], **settings), layer("flatten")]
    joined = layer("concat", inputs=[f"flatten{number}" for number in range(1, 21)])
    layers = [layer("conv", channels=3, kernel=1), *branches, joined, layer("dense")]
    run = begin(layers, "train.steps=1", "optimizer.type=sgd")
    found = hold_against(reference_steps(tensorflow, run), run)
    assert not found.partings, {name: gap for name, gap in found.by_layer.items() if gap > 1e-12}


def test_the_wrong_moving_variance_is_found(tensorflow, begin, monkeypatch):
    run = begin([layer("batch_norm", variance="biased"), layer("dense")])
    references = list(reference_steps(tensorflow, run))
    monkeypatch.setattr(norms.TensorFlowBatchNorm, "forward", torch.nn.BatchNorm2d.forward)
    first = hold_against(references, run).partings[0]
    assert (first["step"], first["kind"], first["name"]) == (1, "moving statistics", "batch_norm1.running_var")


@pytest.mark.parametrize("part", [0, 1], ids=["images", "weight"])
def test_a_winograd_gradient_that_is_off_by_a_hundredth_is_found(tensorflow, begin, monkeypatch, part):
    run = begin(NETWORKS["resnet"], "train.precision=float32")
    assert all(check.passed for check in check_gradients(tensorflow, run))

    def backward(*arguments, real=winograd.backward):
        gradients = list(real(*arguments))
        gradients[part] = gradients[part] if gradients[part] is None else gradients[part] * 1.01
        return gradients

    monkeypatch.setattr(winograd, "backward", backward)
    assert not check_gradients(tensorflow, run)[1].passed


def test_a_gradient_that_is_wrong_only_between_layers_is_found(tensorflow, begin, monkeypatch):
    run = begin(NETWORKS["mobilenet"], "train.precision=float32", "train.kernels=stock")
    monkeypatch.setattr(joins.Add, "join", lambda _, first, second: first + second.detach())
    assert [check.passed for check in check_gradients(tensorflow, run)] == [False, True]


@pytest.mark.parametrize("kernel", [3, 5])
def test_twenty_adam_steps_on_the_kernels_follow_tensorflow_through_wide_convolutions(tensorflow, begin, kernel):
    # tanh has no ties, at which rounding would send the two runs different ways.
    wide = [each for channels in (16, 32) for each in (layer("conv", channels=channels, kernel=kernel), layer("tanh"))]
    run = begin([*wide, layer("dense")], "train.precision=float32", "train.kernels=fused", "train.steps=20")
    build_graph(tensorflow, run)
    state = restore_state(run.start)
    for step, batch in enumerate(tensorflow_batches(run)):
        theirs = tensorflow.ask("step", batch=batch, watched=1)
        assert train_step(state, run.batches[step]).item() == pytest.approx(theirs["loss"], rel=1e-3, abs=1e-5)
    expected, moved = theirs["weights"]["conv2.weight"], state.network.conv2.weight.detach().permute(2, 3, 1, 0).numpy()
    travelled = np.abs(expected - run.start.weights["conv2.weight"].permute(2, 3, 1, 0).numpy()).mean()
    assert np.abs(moved - expected).mean() < 1e-3 * travelled
