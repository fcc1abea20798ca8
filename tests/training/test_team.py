"""Several ranks under the real torchrun, on loopback."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import distributed

import torchcorn
from tests.helpers import TINY, assert_same_run, finish, logged, sets, start
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import read_metrics
from torchcorn.training.team import join_team, name_of_attempt

LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=3"]


def torchrun(ranks, recipe, photos, run, overrides):
    # Without "--", torchrun takes --run for a short form of its own --run-path.
    arguments = ["--", "train", recipe, "--data", photos, "--run", run, *sets(overrides)]
    return start(*arguments, launcher=[*LAUNCHER, f"--nproc-per-node={ranks}"])


def test_any_number_of_ranks_matches_one_process(colour_photos, tmp_path):
    # 7 images divide by neither 2 nor 3, and nor do the 5 of the validation split.
    settings = [*TINY, "train.precision=float64", "train.batch_size=7", "loss.class_weights=[1,2,3]"]
    settings += ["augment.brightness=10", "augment.contrast=[0.8,1.2]"]
    settings.append('model.freeze=["batch_norm*"]')  # Or each rank would normalise its own share.
    torchcorn.train("corn", colour_photos, tmp_path / "one", settings)
    finish(torchrun(2, "corn", colour_photos, tmp_path / "team", [*settings, "train.steps=20"]))
    assert "Resuming" in finish(torchrun(3, "corn", colour_photos, tmp_path / "team", settings))
    assert_same_run(tmp_path / "one", tmp_path / "team", tolerance=1e-9)
    one, team = (
        [(row["count"], row["correct"]) for row in read_metrics(tmp_path / name / "metrics.jsonl") if "count" in row]
        for name in ("one", "team")
    )
    assert one == team and len(team) == 4


@pytest.mark.parametrize(("recipe", "victim"), [("corn", 1), pytest.param("cifar10", 0, marks=pytest.mark.slow)])
def test_a_killed_rank_restarts_and_ends_on_the_same_bits(colour_photos, tmp_path, recipe, victim):
    settings = [*TINY, "schedule.steps=80", "data.validation=0"]
    finish(torchrun(2, recipe, colour_photos, tmp_path / "whole", settings))
    # Every rank scored its share of the test split with the model that was saved.
    ((_, loss),) = logged(tmp_path / "whole", "test")
    assert loss == pytest.approx(torchcorn.evaluate(tmp_path / "whole", colour_photos)["loss"], rel=1e-4)
    launcher = torchrun(2, recipe, colour_photos, tmp_path / "broken", settings)
    while not Run(tmp_path / "broken").checkpoints():
        assert launcher.poll() is None, launcher.stdout.read()
        time.sleep(0.01)
    (rank,) = (child for child in psutil.Process(launcher.pid).children() if child.environ()["RANK"] == str(victim))
    rank.kill()
    assert "Resuming" in finish(launcher)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_ranks_agree_on_a_new_attempt_whatever_the_dead_ones_left():
    store, names = distributed.HashStore(), []
    store.set("asks/2", "a rank that died while it asked")
    for late in range(3):

        def join(rank, late=late):
            time.sleep(0.05 * (rank == late))
            return name_of_attempt(store, rank, 3)

        with ThreadPoolExecutor(3) as ranks:
            (name,) = set(ranks.map(join, range(3)))
        names.append(name)
    assert len(set(names)) == 3


def test_messages_avoid_the_callers_own_group(tmp_path):
    distributed.init_process_group("gloo", store=distributed.FileStore(str(tmp_path / "store")), rank=0, world_size=1)
    try:
        with join_team(torch.device("cpu")) as team:
            assert team.messages not in (None, distributed.group.WORLD)
            assert distributed.get_backend(team.messages) == "gloo"
        assert distributed.is_initialized()
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "factory"), [(1, "Residual"), (2, "Residual"), (3, "Awkward")])
def test_a_users_module_killed_at_random_ends_on_the_same_bits(colour_photos, tmp_path, ranks, factory):
    (script := tmp_path / "shop.py").write_text(
        "import sys, torchcorn\n"
        f"from tests.training.modules import JITTER, {factory}\n"
        f"settings = {[*TINY, 'schedule.steps=150', 'train.save_every=7', 'train.kernels=auto']}\n"
        f"torchcorn.train('corn', *sys.argv[1:], settings, module={factory}, transform=JITTER)"
    )
    chance, broken = random.Random(ranks), tmp_path / "broken"

    def launch(run):
        command = [sys.executable, *LAUNCHER, f"--nproc-per-node={ranks}", script, colour_photos, run]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    finish(launch(tmp_path / "whole"))
    launcher = launch(broken)
    for least in (10, 45, 80):
        target = least + chance.randrange(20)
        while max(Run(broken).checkpoints(), default=0) < target:
            assert launcher.poll() is None, launcher.stdout.read()
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.03))
        chance.choice(psutil.Process(launcher.pid).children()).kill()
    assert finish(launcher).count("exitcode: -9") == 3
    assert_same_run(tmp_path / "whole", broken)
