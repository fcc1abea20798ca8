"""Several ranks under the real torchrun, on loopback."""

import time

import psutil
import pytest

import torchcorn
from tests.helpers import TINY, assert_same_run, finish, sets, start
from torchcorn.runs.folder import Run
from torchcorn.runs.metrics import read_metrics


def torchrun(ranks, recipe, photos, run, overrides):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
    # Without "--", torchrun takes --run for a short form of its own --run-path.
    arguments = ["--", "train", recipe, "--data", photos, "--run", run, *sets(overrides)]
    return start(*arguments, launcher=[*launcher, f"--nproc-per-node={ranks}"])


def test_any_number_of_ranks_matches_one_process(colour_photos, tmp_path):
    # 7 images divide by neither 2 nor 3, and nor do the 5 of the validation split.
    settings = [*TINY, "train.precision=float64", "train.batch_size=7", "loss.class_weights=[1,2,3]"]
    settings += ["augment.brightness=10", "augment.contrast=[0.8,1.2]"]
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
    settings = [*TINY, "schedule.steps=80"]
    finish(torchrun(2, recipe, colour_photos, tmp_path / "whole", settings))
    launcher = torchrun(2, recipe, colour_photos, tmp_path / "broken", settings)
    while not Run(tmp_path / "broken").checkpoints():
        assert launcher.poll() is None, launcher.stdout.read()
        time.sleep(0.01)
    (rank,) = (child for child in psutil.Process(launcher.pid).children() if child.environ()["RANK"] == str(victim))
    rank.kill()
    assert "Resuming" in finish(launcher)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
