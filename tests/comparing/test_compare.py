import json
import sys
import venv
from dataclasses import replace as with_fields

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from torch.nn import functional

from tests.helpers import make_photos, sets
from torchcorn import InputError, TFRecordDataset, compare, pack
from torchcorn.comparing.checks import difference
from torchcorn.comparing.child import own_child, tensorflow_child
from torchcorn.comparing.compare import _runs
from torchcorn.comparing.lockstep import check_draws, hold_against, reference_steps
from torchcorn.comparing.outcome import Outcome, check_first_step, tensorflow_outcome
from torchcorn.comparing.reading import check_reading
from torchcorn.data import augment, batches
from torchcorn.model import layers, preprocess
from torchcorn.recipe import shapes
from torchcorn.recipe.files import load_recipe
from torchcorn.records.format.writing import encode_example, write_records
from torchcorn.records.photos import Resize
from torchcorn.reporting.comparison_section import comparison_figure, comparison_tables
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.training import optimizer, step
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.job import prepare_job
from torchcorn.training.state import initial_checkpoint, restore_state

# Every row of the table of differences has a part to play here.
EVERYTHING = """
[data]
size = 14
[input]
range = [0, 255]
crop = 12
standardise = true
[augment]
random_crop = true
shift = 1
flip_left_right = true
flip_up_down = true
transpose = true
brightness = 63
contrast = [0.2, 1.8]
[model]
layers = [
    { type = "conv", channels = 12, kernel = 3, stride = 2, std = 0.2, bias = 0.1 },
    { type = "max_pool", kernel = 3, stride = 2 },
    { type = "relu" },
    { type = "lrn", radius = 4, alpha = 0.01, beta = 0.75 },
    { type = "conv", channels = 4, kernel = [2, 3], std = 0.2, bias = false },
    { type = "average_pool" },
    { type = "dense", units = 32, std = 0.2, bias = 0.1, l2 = 1e-3 },
    { type = "relu" },
    { type = "dropout", keep = 0.7 },
    { type = "dense", std = 0.2, l2 = 1e-3 },
]
[optimizer]
learning_rate = 0.01
[schedule]
decay = 0.9
decay_every = 2.5
[average]
decay = 0.5
[train]
steps = 23
batch_size = 5
kernels = "stock"
precision = "float64"
"""
SMALL_CORN = ["data.size=16", "model.layers.conv1.channels=4", "model.layers.conv2.channels=8", "train.batch_size=6"]


@pytest.fixture(scope="module")
def tensorflow(tensorflow_python):
    with tensorflow_child(tensorflow_python) as child:
        child.ask("start", threads=1)
        yield child


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    make_photos(folder / "photos", ("11.8", "13", "20"))
    make_photos(folder / "photos", ("11.8",), seed=1)
    (folder / "everything.toml").write_text(EVERYTHING)

    def prepared(*overrides, recipe=folder / "everything.toml"):
        job = prepare_job(load_recipe(recipe, overrides), folder / "photos", folder / "packed")
        return initial_checkpoint(job.info), job.train

    return prepared


@pytest.fixture(scope="module")
def recorded(tensorflow, prepare):
    start, samples = prepare()
    return list(reference_steps(tensorflow, start, samples)), start, samples


def test_a_correct_port_stays_within_rounding(recorded):
    found = hold_against(*recorded)
    assert [check.name for check in found.checks()] == ["layer outputs", "loss", "averages", "weights"]
    assert max(check.difference for check in found.checks()) < 1e-12
    assert len(found.losses["torchcorn"]) == 23
    assert not found.partings


def stock_epsilon(patch):
    patch(step, "set_adam_epsilon", lambda *_: None)


def l2_on_everything(patch):
    original = torch.optim.Adam
    patch(torch.optim, "Adam", lambda groups, *a, **k: original([g | {"weight_decay": 1e-3} for g in groups], *a, **k))


def l2_without_the_half(patch):
    return ["model.layers.dense1.l2=2e-3"]


def l2_left_out_of_the_loss(patch):
    patch(step, "l2_penalty", lambda _: 0.0)


def average_without_warm_up(patch):
    return ["average.warm_up=false"]


def average_without_its_limit(patch):
    return ["average.decay=0.99"]


def average_after_the_update(patch):
    update, apply_gradients = MovingAverage.update, step.apply_gradients
    patch(MovingAverage, "update", lambda *_: None)
    patch(step, "apply_gradients", lambda state: (apply_gradients(state), update(state.average, state.step - 1)))


def average_from_the_first_update(patch):
    update = MovingAverage.update
    patch(MovingAverage, "update", lambda self, done: update(self, done - 1))


def period_rounded_down(patch):
    return ["schedule.decay_every=2"]


def decay_a_step_early(patch):
    factor = optimizer.rate_factor
    patch(optimizer, "rate_factor", lambda schedule, done: factor(schedule, done + 1))


def schedule_restarted_on_resume(patch):
    patch("torchcorn.training.state.make_scheduler", lambda o, schedule, _: optimizer.make_scheduler(o, schedule, 0))


def keep_taken_for_drop(patch):
    return ["model.layers.dropout1.keep=0.3"]


def even_padding(patch):
    patch(
        shapes, "same_padding", lambda size, kernel, stride, real=shapes.same_padding: real(size, kernel, stride)[::-1]
    )


def pools_padded_with_zeros(patch):
    patch(layers, "_pad", lambda x, padding, value=0.0, real=layers._pad: real(x, padding))


def padding_counted_in_the_mean(patch):
    patch(layers.PaddedAveragePool, "forward", layers.PaddedAveragePool._mean)


def flatten_channels_first(patch):
    patch(layers, "flatten_hwc", lambda x: x.flatten(1))


def kernels_transposed(patch):
    forward = layers.PaddedConv2d._conv_forward
    flip = lambda weight: weight.mT if weight.shape[2] == weight.shape[3] else weight  # noqa: E731
    patch(layers.PaddedConv2d, "_conv_forward", lambda self, x, weight, bias: forward(self, x, flip(weight), bias))


def alpha_on_the_mean(patch):
    patch(layers.LocalResponseNorm, "forward", lambda _, x: functional.local_response_norm(x, 9, 0.01, 0.75, 1))


def sample_deviation(patch):
    patch(preprocess, "standardise", lambda x: (x - x.mean((1, 2, 3), True)) / x.std((1, 2, 3), keepdim=True))


def contrast_about_the_grey_mean(patch):
    patch(augment, "adjust_contrast", lambda x, by: (x - x.mean((1, 2, 3), True)) * by + x.mean((1, 2, 3), True))


def clipped_contrast(patch):
    patch(augment, "adjust_contrast", lambda x, by, real=augment.adjust_contrast: real(x, by).clamp(0, 255))


def brightness_that_multiplies(patch):
    def distort(pixels, settings, size, draws, dtype):
        factors = torch.from_numpy(1 + (2 * draws[:, 7] - 1) * settings.brightness / 255).view(-1, 1, 1, 1)
        return augment.augment(pixels * factors, replace(settings, brightness=0), size, draws, dtype)

    patch(batches, "augment", distort)


@pytest.mark.parametrize(
    ("mistake", "first"),
    [
        (stock_epsilon, (1, "weights", "conv1.weight")),
        (l2_on_everything, (1, "weights", "conv1.weight")),
        (l2_without_the_half, (1, "loss", "the loss")),
        (l2_left_out_of_the_loss, (1, "loss", "the loss")),
        (average_without_warm_up, (2, "averages", "conv1.weight")),
        (average_without_its_limit, (10, "averages", "conv1.weight")),
        (average_after_the_update, (1, "averages", "conv1.weight")),
        (average_from_the_first_update, (2, "averages", "conv1.weight")),
        (period_rounded_down, (3, "weights", "conv1.weight")),
        (decay_a_step_early, (3, "weights", "conv1.weight")),
        (schedule_restarted_on_resume, (21, "weights", "conv1.weight")),
        (keep_taken_for_drop, (1, "layer outputs", "dropout1")),
        (even_padding, (1, "layer outputs", "conv1")),
        (pools_padded_with_zeros, (1, "layer outputs", "max_pool1")),
        (padding_counted_in_the_mean, (1, "layer outputs", "average_pool1")),
        (flatten_channels_first, (1, "layer outputs", "dense1")),
        (kernels_transposed, (1, "layer outputs", "conv1")),
        (alpha_on_the_mean, (1, "layer outputs", "lrn1")),
        (sample_deviation, (1, "layer outputs", "input")),
        (contrast_about_the_grey_mean, (1, "layer outputs", "input")),
        (clipped_contrast, (1, "layer outputs", "input")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_planted_mistake_fails_where_it_was_planted(recorded, monkeypatch, mistake, first):
    references, start, samples = recorded
    recipe = load_recipe(start.info.recipe, mistake(monkeypatch.setattr) or [])
    found = hold_against(references[: first[0]], with_fields(start, info=replace(start.info, recipe=recipe)), samples)
    assert tuple(found.partings[0][key] for key in ("step", "kind", "name")) == first
    assert not all(check.passed for check in found.checks())


def test_brightness_counts_where_no_standardising_cancels_it(tensorflow, prepare, monkeypatch):
    start, samples = prepare("input.standardise=false", "train.steps=1")
    references = list(reference_steps(tensorflow, start, samples))
    assert not hold_against(references, start, samples).partings
    brightness_that_multiplies(monkeypatch.setattr)
    assert hold_against(references, start, samples).partings[0]["name"] == "input"


def test_flat_images_need_the_floor_under_the_deviation(tensorflow, prepare, monkeypatch):
    start, samples = prepare("input.range=[0, 0.01]", "train.steps=1")
    references = list(reference_steps(tensorflow, start, samples))
    assert not hold_against(references, start, samples).partings
    monkeypatch.setattr(preprocess, "standardise", lambda x: functional.layer_norm(x, x.shape[1:], eps=0))
    assert hold_against(references, start, samples).partings[0]["name"] == "input"


def test_shared_draws_are_held_to_tensorflows_distributions(tensorflow, prepare, monkeypatch):
    def verdicts():
        return [check.passed for check in check_draws(tensorflow, *prepare())]

    assert verdicts() == [True, True]
    masks = batches.Batches._dropout_masks
    monkeypatch.setattr(batches.Batches, "_dropout_masks", lambda *a: {k: ~mask for k, mask in masks(*a).items()})
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda x, std, a, b: torch.nn.init.normal_(x, std=std))
    assert verdicts() == [False, False]


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.type=sgd", "optimizer.momentum=0.9", "loss.class_weights=balanced", "loss.label_smoothing=0.1"],
        ["optimizer.type=sgd", "optimizer.momentum=0.8", "optimizer.nesterov=true", "loss.class_weights=[1, 2, 0.3]"],
        ["schedule.warmup_steps=3", "schedule.cosine_to=0.1", "schedule.steps=15", "average.warm_up=false"],
        ["model.task=regression", "loss.reduction=sum", "average.decay=0", "augment.random_crop=false"],
        ["model.task=regression", "loss.error=absolute", "model.layers.average_pool1.type=global_pool"],
        ["data.size=[14, 20]", "input.crop=[10, 12]", "augment.shift=17", "data.channels=1"],
    ],
    ids=lambda overrides: overrides[1],
)
def test_other_settings_agree(tensorflow, prepare, overrides):
    start, samples = prepare(*overrides)
    assert not hold_against(reference_steps(tensorflow, start, samples), start, samples).partings


@pytest.mark.parametrize("override", ["train.kernels=stock", "train.kernels=fused", "input.standardise=false"])
def test_float32_meets_tensorflows_own_image_operations_and_lrn(tensorflow, prepare, monkeypatch, override):
    start, samples = prepare("train.precision=float32", "train.steps=1", override)
    theirs = tensorflow_outcome(tensorflow, start, samples, None)

    def verdicts():
        state, outputs = restore_state(start), []
        state.network.register_forward_hook(lambda _, inputs, output: outputs.append(output.detach().numpy()))
        loss = step.train_step(state, batches.Batches(samples, start.info.recipe, start.info.plan)[0])
        return [check.passed for check in check_first_step(Outcome([loss.item()], outputs[0], {}), theirs)]

    assert verdicts() == [True, True]
    clipped_contrast(monkeypatch.setattr)
    assert verdicts() == [False, False]


def test_a_bad_label_is_an_error_as_in_tensorflow(tmp_path):
    write_records(tmp_path / "train.tfrecords", [encode_example(bytes(range(192)), label) for label in (0, 1, -100)])
    with pytest.raises(InputError, match="label -100"):
        prepare_job(load_recipe("mnist-softmax"), tmp_path / "train.tfrecords", tmp_path)


def test_three_readers_agree_until_ours_errs(tensorflow, colour_photos, tmp_path):
    kinds = [{"one_hot": True, "gzip": True, "shards": 2}, {"encoding": "png", "channels": 1}, {"encoding": "jpeg"}]
    for number, options in enumerate(kinds):
        pack(colour_photos, tmp_path / str(number), size=(10, 12), **options)
    mixed = []
    for size in (8, 9):
        Image.effect_noise((size, 7), 50).save(tmp_path / "image.png")
        mixed.append(encode_example((tmp_path / "image.png").read_bytes(), size))
    write_records(tmp_path / "mixed.tfrecords", mixed)
    datasets = [TFRecordDataset(tmp_path / str(number)) for number in range(len(kinds))]
    datasets.append(TFRecordDataset(tmp_path / "mixed.tfrecords", resize=Resize(4, 4)))
    with own_child("tfrecord") as tfrecord:
        assert [check.difference for check in check_reading(datasets, [tensorflow, tfrecord])] == [0, 0]
        datasets[0].labels[3] += 1
        read_one = datasets[1].records.read_one
        datasets[1].records.read_one = lambda number: read_one(number) ^ (number == 5)
        checks = check_reading(datasets, [tensorflow, tfrecord])
    assert [check.difference for check in checks] == [2, 2]
    assert "other label at train" in checks[0].detail


@pytest.fixture(scope="module")
def compared(cli, tensorflow_python, colour_photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("comparison")
    options = [*sets([*SMALL_CORN, "train.steps=7"]), "--python", tensorflow_python, "--out", out, "--json"]
    return json.loads(cli("compare", "corn-tutorial", "--data", colour_photos, *options).stdout), out


def test_the_command_on_a_small_corn_network(compared):
    result, out = compared
    assert result["passed"]
    assert [len(losses) for losses in result["losses"].values()] == [7, 7]
    np.testing.assert_allclose(result["losses"]["torchcorn"], result["losses"]["tensorflow"], rtol=1e-9)
    assert {check["part"] for check in result["checks"]} == {"data", "draws", "float64", "float32"}
    ours, theirs = result["outcome"]["torchcorn"], result["outcome"]["tensorflow"]
    assert (ours["count"], ours["accuracy"]) == (theirs["count"], theirs["accuracy"])
    assert min(side["peak_bytes"] for side in (ours, theirs)) > 50e6
    assert json.loads((out / "comparison.json").read_text()) == result
    assert Image.open(out / "comparison.png").width > 500
    assert "Passed: torchcorn and TensorFlow agree" in (out / "comparison.html").read_text()


def test_a_mismatch_is_named_and_exits_with_1(cli, compared, monkeypatch):
    result = json.loads(json.dumps(compared[0]))
    result |= {"passed": False, "first_mismatch": {"step": 3, "kind": "layer outputs", "name": "conv2"}}
    result["checks"][-1] |= {"passed": False, "difference": None}
    result["arithmetic"]["by_step"]["loss"][-1] = result["outcome"]["drift"][-1] = None
    monkeypatch.setattr(sys.modules["torchcorn.comparing.compare"], "compare", lambda *_, **__: result)
    output = cli("compare", "corn-tutorial", "--data", "photos", exit_code=1).stdout
    assert "first part ways at step 3, in conv2" in output
    assert "MISMATCH" in output
    assert len(comparison_figure(result).axes) == 3
    with pytest.raises(InputError, match="Upgrade torchcorn"):
        comparison_tables(result | {"version": 99})


def test_nan_and_other_shapes_never_pass():
    assert difference(np.array([np.nan]), np.array([np.nan])) == np.inf
    assert difference(np.ones((2, 1)), np.ones(2)) == np.inf


def test_the_runs_are_short_unless_the_user_sets_them():
    def sizes(*overrides):
        card = ModelCard(classes=("a", "b", "c"), shape=(128, 128, 3), resize=Resize(128, 128))
        info = RunInfo(recipe=load_recipe("corn-tutorial", overrides), card=card)
        runs = _runs(info, {override.partition("=")[0] for override in overrides})
        return [(run.recipe.last_step, run.recipe.train.batch_size) for run in runs]

    assert sizes() == [(13, 4), (6, 100)]
    assert sizes("train.steps=150") == [(150, 4), (150, 100)]
    assert sizes("train.steps=2", "train.batch_size=50") == [(2, 50), (2, 50)]


def test_without_tensorflow_it_says_how_to_get_it(cli, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    command = ["compare", "corn-tutorial", "--data", tmp_path, "--python"]
    assert 'pip install ".[tensorflow]"' in cli(*command, python, exit_code=2).stderr
    assert "Cannot start" in cli(*command, tmp_path / "absent", exit_code=2).stderr


@pytest.mark.parametrize("recipe", [["pretrained"], ["mnist-mlp", "--set", "model.layers.relu1.type=batch_norm"]])
def test_recipes_without_a_twin_are_refused(cli, recipe):
    assert "no TensorFlow twin" in cli("compare", *recipe, "--data", "photos", exit_code=2).stderr


@pytest.mark.slow
def test_a_planted_mistake_fails_the_whole_command(cli, tensorflow_python, golden, monkeypatch):
    stock_epsilon(monkeypatch.setattr)
    options = [*sets([*SMALL_CORN, "train.steps=2"]), "--python", tensorflow_python]
    output = cli("compare", "corn-tutorial", "--data", golden / "train.tfrecords", *options, exit_code=1).stdout
    assert "first part ways at step 1, in conv1.weight" in output
    assert "accuracy" not in output  # These records have no test split.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "data", "overrides"),
    [
        ("corn-tutorial", "corn-varieties", ["train.steps=12", "train.batch_size=4"]),
        ("corn", "corn-varieties", ["train.steps=25", "train.batch_size=4"]),
        (
            "corn",
            "corn-count",
            ["model.task=regression", "loss.error=absolute", "train.steps=25", "train.batch_size=4"],
        ),
        ("cifar10-tutorial", "corn-varieties", ["train.steps=25", "train.batch_size=16"]),
        ("mnist-softmax", "mnist", []),
        ("mnist-feed", "mnist", []),
        ("mnist-mlp", "mnist", ["train.steps=310"]),
    ],
)
def test_bundled_recipes_at_full_size(shared_data, tensorflow_python, recipe, data, overrides):
    result = compare(recipe, shared_data / data, overrides, python=tensorflow_python)
    assert result["passed"], result["checks"]
