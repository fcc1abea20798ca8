"""Graphs that real TensorFlow saved are imported exactly, have their differences listed, or are refused by name."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import torchcorn
from torchcorn import InputError, import_tf
from torchcorn.data.batches import Batch
from torchcorn.model.variables import variables_of
from torchcorn.recipe.layer_rules import kind
from torchcorn.runs.folder import open_checkpoint
from torchcorn.runs.origin import read_origin
from torchcorn.training.state import restore_state
from torchcorn.training.step import train_step

FROM_BYTES = ("dataset_functions", "dataset_of_batches", "decoded_inside")
HARMLESS = ("the class names", "the step", "train.batch_size")


def imported(folder, run, **options):
    source = folder / "frozen.pb" if (folder / "frozen.pb").exists() else folder / "model"
    return import_tf(source, run, pixel_range=None if folder.name in FROM_BYTES else (0, 1), **options)


def gap(folder, run, after=lambda outputs: outputs):
    """The largest difference from TensorFlow, over its largest output."""
    expected = np.load(folder / "expected.npz")
    outputs = expected["outputs"]
    ours = after(
        torchcorn.load(run, weights="raw")(torch.from_numpy(expected["pixels"][: len(outputs)]).movedim(-1, 1))
    )
    return np.abs(ours.numpy().reshape(outputs.shape) - outputs).max() / np.abs(outputs).max()


def layers_of(run):
    return open_checkpoint(run).info.recipe.model.layers


def after_one_update(folder, run, result):
    """The largest difference from TensorFlow's variables, each over how far TensorFlow moved it."""
    expected, before = np.load(folder / "expected.npz"), open_checkpoint(run)
    state, targets = restore_state(before), torch.tensor(expected["labels"])
    targets = targets * 2.5 + 1 if before.info.card.task == "regression" else targets
    train_step(state, Batch(torch.from_numpy(expected["pixels"]).movedim(-1, 1), targets, 6))
    reached, gaps = state.checkpoint(), []
    for variable in variables_of(before.info.plan):
        name = f"next/{result.variables[variable.key]}"
        groups = [("weights", name)] + [("averages", f"{name}/ExponentialMovingAverage")] * bool(reached.averages)
        for group, key in groups:
            old, new = (variable.to_tensorflow(getattr(each, group)[variable.key]) for each in (before, reached))
            gaps.append(np.abs(new - expected[key]).max() / (np.abs(old - expected[key]).max() + 1e-3))
    return max(gaps)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("switched_norms", "conv batch_norm relu conv batch_norm sum dense batch_norm relu dense"),
        ("norm_saved_in_training", "conv batch_norm dense"),
        ("functional_conds", "conv relu dropout dense"),
        ("dropouts", "conv dropout dense dropout dropout dense"),
        ("channels_first", "conv relu crop crop pad concat batch_norm transpose dropout dense"),
        ("separable_and_atrous", "depthwise_conv conv conv pad conv dense"),
        ("attention", None),
        ("prepared_inside", None),
        ("mapped_standardisation", "conv dense"),
        ("mapped_by_function", "crop conv dense"),
        ("two_heads", "dense relu dense dense concat"),
        ("steering", "conv elu dense atan scale"),
        ("dataset_functions", "crop pick standardise conv dense"),
        ("dataset_of_batches", "resize conv dense"),
        ("decoded_inside", "conv dense"),
        ("constant_channels", "conv pad pad dense"),
        ("noise_in_training", "conv dropout dense"),
        ("layer_norm_as_batch_norm", "conv layer_norm dense"),
        ("fed_queue", "conv dense"),
    ],
)
def test_networks_are_exact_and_read_as_they_were_meant(programs, tmp_path, name, kinds):
    imported(programs / name, tmp_path)
    assert gap(programs / name, tmp_path) < 1e-5
    assert kinds in (None, " ".join(map(kind, layers_of(tmp_path))))


def test_arithmetic_becomes_the_layers_that_it_spells(programs, tmp_path):
    imported(programs / "written_activations", tmp_path)
    assert gap(programs / "written_activations", tmp_path, lambda logits: logits.softmax(1)) < 1e-5
    kinds = [kind(layer) for layer in layers_of(tmp_path) if kind(layer) != "conv"]
    assert kinds == ["leaky_relu", "prelu", "hard_swish", "gelu", "layer_norm", "silu", "dense"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dropouts", [(1, "element"), (0.6, "element"), (0.7, "element")]), ("functional_conds", [(0.75, "channel")])],
)
def test_dropouts_keep_the_rates_of_training(programs, tmp_path, name, expected):
    imported(programs / name, tmp_path)
    assert [(layer.keep, layer.per) for layer in layers_of(tmp_path) if kind(layer) == "dropout"] == expected


def test_several_heads_are_values(programs, tmp_path):
    imported(programs / "two_heads", tmp_path)
    card = open_checkpoint(tmp_path).info.card
    assert (card.task, card.value_count) == ("regression", 5)


@pytest.mark.parametrize(
    "name", ["switched_norms", "norm_saved_in_training", "steering", "smoothed", "summed_by_hand", "only_the_head"]
)
def test_the_next_update_is_tensorflows(programs, tmp_path, name):
    result = imported(programs / name, tmp_path)
    assert [each for each in result.unsaid if not each.startswith((*HARMLESS, "that 1 batch norms were saved"))] == []
    assert after_one_update(programs / name, tmp_path, result) < 1e-3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mean_of_all", "0.33333 times the mean"),
        ("hinge", "the loss: it is none of"),
        ("huber", "the loss: it is none of"),
        ("penalty_for_each_image", "a penalty that is not L2"),
        ("activity_penalty", "further term from Mean"),
        ("clipped_by_norm", "such as clipping"),
        ("shrunk_after_each_update", "apart from the optimizer"),
        ("averaged_afterwards", "the order of the average"),
        ("in_steps", "the schedule"),
    ],
)
def test_what_trains_otherwise_is_listed(programs, tmp_path, name, words):
    result = imported(programs / name, tmp_path)
    assert gap(programs / name, tmp_path) < 1e-5
    assert [words in each for each in result.unsaid if not each.startswith(HARMLESS)].count(True) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unknown_operations", r"Cannot carry over Tan \(Tan\).* also holds Cumsum"),
        ("python_code", r"PyFunc \(flip\): it is Python code.* --input flip"),
        ("mixes_images", "mixes the images of a batch"),
        ("normalised_by_the_batch", "batch_norm1, and keeps no moving averages.* --data"),
        ("unknown_preparation", r"Tan \(Tan\).* also holds Roll.* --input rolled,"),
        ("noisy", "RandomStandardNormal"),
        ("random_depth", "chooses among layers at random"),
        ("fed_gain", "depends on gain, which is fed"),
        ("two_images", "joins images and other"),
        ("segmenter", "a map of 12x12x2"),
        ("detector", "is a detector"),
        ("hue_in_the_pipeline", "AdjustHue.* --input IteratorGetNext"),
    ],
)
def test_what_cannot_be_carried_is_named(programs, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        imported(programs / name, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_input_starts_after_python_code(programs, tmp_path):
    imported(programs / "python_code", tmp_path, input="flip", channel_order="bgr")
    assert gap(programs / "python_code", tmp_path) < 1e-5
    feed = read_origin(tmp_path).feed
    assert (feed.tensor, feed.is_bgr) == ("flip:0", True)


def test_statistics_that_the_graph_never_kept_are_measured(programs, tmp_path):
    folder = programs / "normalised_by_the_batch"
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.load(folder / "expected.npz")["pixels"]):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    imported(folder, tmp_path / "run", data=tmp_path / "photos")
    assert gap(folder, tmp_path / "run") < 1e-5
    assert read_origin(tmp_path / "run").batch_statistics == ("batch_norm1",)


def check_random_graphs(folder, seeds, runs):
    outcomes = Counter()
    for seed in seeds:
        try:
            imported(folder / str(seed), runs / str(seed))
        except InputError as error:
            assert seed % 4 == 0, (seed, error)
            outcomes["refused"] += 1
        else:
            assert gap(folder / str(seed), runs / str(seed)) < 1e-4, seed
            outcomes["exact"] += 1
    assert outcomes["refused"] > 0 < outcomes["exact"]


def test_random_graphs_are_never_wrong(programs, tmp_path):
    check_random_graphs(programs, range(16), tmp_path)


@pytest.mark.slow
def test_many_random_graphs_are_never_wrong(run_programs, tmp_path):
    check_random_graphs(run_programs(16, 400), range(16, 400), tmp_path)
