import errno
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import torchcorn
from tests.helpers import TINY, assert_same_run, finish, logged, make_photos, sets, start
from torchcorn.runs.folder import Run, open_checkpoint


def train(photos, run, *overrides, recipe="corn"):
    return torchcorn.train(recipe, photos, run, [*TINY, *overrides])


def newest_file(run):
    return list(Run(run).checkpoints().values())[-1]


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("kills", "kernels"),
    [(3, "stock"), *(pytest.param(20, kernels, marks=pytest.mark.slow) for kernels in ("stock", "fused"))],
)
def test_killed_runs_end_on_the_same_bits(colour_photos, tmp_path, kills, kernels):
    steps = 20 * kills + 60
    settings = sets([*TINY, f"schedule.steps={steps}", "train.save_every=3", f"train.kernels={kernels}"])
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    chance = random.Random(0)

    def launch(run):
        return start("train", "corn", "--data", colour_photos, "--run", run, *settings)

    def is_saving():
        return any((broken / "checkpoints").glob("*.partial"))

    def hold_in_a_save(process):
        held = psutil.Process(process.pid)
        while True:
            wait_until(is_saving, process)
            held.suspend()
            wait_until(lambda: held.status() == psutil.STATUS_STOPPED, process)
            if is_saving():
                return
            held.resume()

    finish(launch(whole))
    for kill in range(kills):
        process, target = launch(broken), 20 * kill + chance.randrange(1, 20)
        if kill % 7 == 6:  # While it starts up, packs or rewinds the log.
            time.sleep(chance.uniform(0.5, 4))
        else:
            wait_until(lambda target=target: max(Run(broken).checkpoints(), default=0) >= target, process)
            hold_in_a_save(process) if kill % 2 == 0 else time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.communicate()
        assert is_saving() or kill % 2 or kill % 7 == 6
    assert "Resuming" in finish(launch(broken))
    assert not is_saving()
    assert_same_run(whole, broken)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("corn", ["train.kernels=fused"]),
        ("cifar10", ["model.layers.conv1.channels=8"]),
        ("corn-tutorial", ["optimizer.learning_rate=1e-3", "schedule.warmup_steps=0", "schedule.decay_every=2"]),
        ("mnist-mlp", ["schedule.warmup_steps=0", "schedule.decay_every=2.5"]),
        ("pretrained", ["model.layers.0.name=test_efficientnet", "model.layers.0.pretrained=false"]),
    ],
)
def test_raising_the_steps_continues_exactly(colour_photos, tmp_path, recipe, overrides):
    overrides = [*overrides, "train.evaluate_every=7"]
    train(colour_photos, tmp_path / "whole", *overrides, "train.steps=12", recipe=recipe)
    for steps in (7, 12):
        train(colour_photos, tmp_path / "parts", *overrides, f"train.steps={steps}", recipe=recipe)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_damaged_newest_checkpoint_falls_back(colour_photos, colour_run, tmp_path, caplog, damage):
    run = Path(shutil.copytree(colour_run, tmp_path / "run"))
    data = bytearray(newest_file(run).read_bytes())
    data[len(data) // 2] ^= 1
    newest_file(run).write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    train(colour_photos, run)
    assert "step-00000030.safetensors is damaged" in caplog.text
    assert_same_run(colour_run, run)


def test_with_every_checkpoint_damaged_it_starts_again(colour_photos, colour_run, tmp_path, caplog):
    run = Path(shutil.copytree(colour_run, tmp_path / "run"))
    for path in Run(run).checkpoints().values():
        path.write_bytes(b"")
    train(colour_photos, run)
    assert "starts again" in caplog.text
    assert_same_run(colour_run, run)


def test_full_disk_keeps_the_earlier_checkpoints(colour_photos, colour_run, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        if "step-00000020" in path.name:
            write_bytes(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    with monkeypatch.context() as patch, pytest.raises(torchcorn.InputError, match="No space left"):
        patch.setattr(Path, "write_bytes", fill_up)
        train(colour_photos, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000010.safetensors"]
    train(colour_photos, tmp_path)
    assert_same_run(colour_run, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(cli, colour_photos, colour_run, tmp_path, monkeypatch, number):
    def signal_at_step_13(row):
        if row["step"] == 13:
            signal.raise_signal(number)

    monkeypatch.setattr("torchcorn.training.log._announce", signal_at_step_13)
    command = ["train", "corn", "--data", colour_photos, "--run", tmp_path, *sets(TINY)]
    assert "Stopped at step 13" in cli(*command, exit_code=128 + number).stderr
    assert open_checkpoint(tmp_path).step == 13
    cli(*command)
    assert_same_run(colour_run, tmp_path)


def test_a_finished_run_is_left_as_it_is(colour_photos, colour_run, tmp_path):
    run = Path(shutil.copytree(colour_run, tmp_path / "run"))
    moved = shutil.copytree(colour_photos, tmp_path / "moved", copy_function=shutil.copy)
    assert train(moved, run)["step"] == 30
    assert len(list((run / "packed").iterdir())) == 1
    assert_same_run(colour_run, run)


def test_other_recipe_data_or_trainer_is_refused(colour_photos, colour_run, tmp_path):
    run = Path(shutil.copytree(colour_run, tmp_path / "run"))
    with pytest.raises(torchcorn.InputError, match=r"optimizer\.learning_rate was 0\.005 and is now 0\.5"):
        train(colour_photos, run, "optimizer.learning_rate=0.5")
    with pytest.raises(torchcorn.InputError, match="other data"):
        train(make_photos(tmp_path / "other", seed=1), run)
    with pytest.raises(torchcorn.InputError, match="photos or labels have been"):
        train(make_photos(tmp_path / "renamed", ("a", "b", "c")), run)
    with pytest.raises(torchcorn.InputError, match="past this recipe's last step"):
        train(colour_photos, run, "train.steps=5")
    with Run(run).lock(), pytest.raises(torchcorn.InputError, match="Another process"):
        train(colour_photos, run)
    assert_same_run(colour_run, run)


def test_start_from_carries_weights_and_renews_a_head_for_other_classes(colour_photos, colour_run, tmp_path):
    frozen = [f"train.start_from={colour_run}", "train.steps=1", "optimizer.learning_rate=1e-12"]
    frozen.append('model.freeze=["batch_norm*"]')  # Their statistics move at any rate.
    earlier = open_checkpoint(colour_run).averages
    train(colour_photos, tmp_path / "same", *frozen)
    torch.testing.assert_close(open_checkpoint(tmp_path / "same").weights, earlier)
    assert logged(tmp_path / "same")[0][1] < logged(colour_run)[0][1] / 2

    train(make_photos(tmp_path / "photos", ("a", "b", "c")), tmp_path / "other", *frozen)
    weights = open_checkpoint(tmp_path / "other").weights
    torch.testing.assert_close(weights["dense1.weight"], earlier["dense1.weight"])
    assert not torch.allclose(weights["dense2.weight"], earlier["dense2.weight"], atol=1e-3)

    with pytest.raises(torchcorn.InputError, match="conv1"):
        train(colour_photos, tmp_path / "misfit", *frozen, "model.layers.conv1.channels=8")


def test_start_from_keeps_predicted_values_when_the_targets_move(value_run, tmp_path):
    run, _ = value_run
    frozen = [f"train.start_from={run}", "train.steps=1", "optimizer.learning_rate=1e-12"]
    train(make_photos(tmp_path / "photos", ("100", "150", "400")), tmp_path / "run", *frozen, recipe="corn-moisture")
    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(torchcorn.load(tmp_path / "run")(images), torchcorn.load(run)(images), atol=1e-3, rtol=0)
