from dataclasses import replace as with_fields

import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional

from torchcorn.comparing.twin.feeding import ShortRun
from torchcorn.comparing.twin.lockstep import check_draws, hold_against, reference_steps
from torchcorn.comparing.twin.outcome import Outcome, check_first_step, tensorflow_outcome
from torchcorn.data import augment, batches
from torchcorn.model import pixels
from torchcorn.model.forms import norms, windows
from torchcorn.recipe.files import load_recipe
from torchcorn.training import optimizer, step
from torchcorn.training.arithmetic import MovingAverage
from torchcorn.training.state import restore_state


@pytest.fixture(scope="module")
def recorded(tensorflow, prepare):
    run = prepare()
    return list(reference_steps(tensorflow, run)), run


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
    real = functional.pad
    patch(functional, "pad", lambda x, sides, **rest: real(x, sides[::-1] if sides == (0, 1, 0, 1) else sides, **rest))


def pools_padded_with_zeros(patch):
    patch(torch.nn.MaxPool2d, "forward", lambda _, x: functional.max_pool2d(functional.pad(x, (0, 1, 0, 1)), 3, 2))


def padding_counted_in_the_mean(patch):
    patch(windows.PaddedAveragePool, "forward", windows.PaddedAveragePool.mean)


def flatten_channels_first(patch):
    patch(windows.FlatLinear, "forward", lambda self, x: functional.linear(x.flatten(1), self.weight, self.bias))


def kernels_transposed(patch):
    real = functional.conv2d
    patch(functional, "conv2d", lambda x, w, *rest: real(x, w.mT if w.shape[2] == w.shape[3] else w, *rest))


def alpha_on_the_mean(patch):
    patch(norms.LocalResponseNorm, "forward", lambda _, x: functional.local_response_norm(x, 9, 0.01, 0.75, 1))


def sample_deviation(patch):
    patch(pixels, "standardise", lambda x, _: (x - x.mean((1, 2, 3), True)) / x.std((1, 2, 3), keepdim=True))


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
    references, run = recorded
    recipe = load_recipe(run.recipe, mistake(monkeypatch.setattr) or [])
    start = with_fields(run.start, info=replace(run.start.info, recipe=recipe))
    found = hold_against(references[: first[0]], ShortRun(start, run.samples))
    assert tuple(found.partings[0][key] for key in ("step", "kind", "name")) == first
    assert not all(check.passed for check in found.checks())


def test_brightness_counts_where_no_standardising_cancels_it(tensorflow, prepare, monkeypatch):
    run = prepare("input.standardise=false", "train.steps=1")
    references = list(reference_steps(tensorflow, run))
    assert not hold_against(references, run).partings
    brightness_that_multiplies(monkeypatch.setattr)
    assert hold_against(references, run).partings[0]["name"] == "input"


def test_flat_images_need_the_floor_under_the_deviation(tensorflow, prepare, monkeypatch):
    run = prepare("input.range=[0, 0.01]", "train.steps=1")
    references = list(reference_steps(tensorflow, run))
    assert not hold_against(references, run).partings
    monkeypatch.setattr(pixels, "standardise", lambda x, _: functional.layer_norm(x, x.shape[1:], eps=0))
    assert hold_against(references, run).partings[0]["name"] == "input"


@pytest.mark.parametrize("tied", ["false", "true"])
def test_shared_draws_are_held_to_tensorflows_distributions(tensorflow, prepare, monkeypatch, tied):
    def verdicts():
        return [check.passed for check in check_draws(tensorflow, prepare(f"model.tie_turns={tied}"))]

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
        ["optimizer.type=adamw", "optimizer.weight_decay=0.1", "augment.gain=0.4", "augment.channel_gain=0.1"],
        ["optimizer.type=rmsprop", "optimizer.momentum=0.9", "optimizer.weight_decay=0.01"],
        ["optimizer.weight_decay=0.01", "optimizer.orthogonalise=true"],
        ["augment.zoom=0.4", "model.tie_turns=true", "augment.gain=0.1", "optimizer.orthogonalise=true"],
        ["optimizer.type=rmsprop", "optimizer.centered=true", "model.freeze=[conv1]"],
        ["data.size=[14, 20]", "input.crop=[10, 12]", "augment.shift=17", "data.channels=1"],
    ],
    ids=lambda overrides: overrides[1],
)
def test_other_settings_agree(tensorflow, prepare, overrides):
    run = prepare(*overrides)
    assert not hold_against(reference_steps(tensorflow, run), run).partings


@pytest.mark.parametrize("override", ["train.kernels=stock", "train.kernels=fused", "input.standardise=false"])
def test_float32_meets_tensorflows_own_image_operations_and_lrn(tensorflow, prepare, monkeypatch, override):
    run = prepare("train.precision=float32", "train.steps=1", override)
    theirs = tensorflow_outcome(tensorflow, run, None)

    def verdicts():
        state, outputs = restore_state(run.start), []
        state.network.register_forward_hook(lambda _, inputs, output: outputs.append(output.detach().numpy()))
        loss = step.train_step(state, run.batches[0])
        return [check.passed for check in check_first_step(Outcome([loss.item()], outputs[0], {}), theirs)]

    assert verdicts() == [True, True]
    clipped_contrast(monkeypatch.setattr)
    assert verdicts() == [False, False]
