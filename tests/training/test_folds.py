"""Cross-validation by sample."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from PIL import Image

import torchcorn
from tests.helpers import TINY, assert_same_run, sets
from tests.training.modules import Residual
from torchcorn.evaluation.scores import out_of_fold_verdicts
from torchcorn.evaluation.slope import corrected
from torchcorn.evaluation.verdicts import judge
from torchcorn.exporting.tf1 import saver_tensors
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.loop import run_loop

SHORT = [*TINY, "train.folds=", "schedule.steps=6", "train.save_every=3", "data.validation=0"]


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    """Ten samples of two shots, whose brightness is their value. The sheet lies elsewhere."""
    folder, random = tmp_path_factory.mktemp("shots"), np.random.default_rng(0)
    (folder / "photos").mkdir()
    lines = ["file,moisture,sample"]
    for sample in range(10):
        for shot in "ab":
            pixels = random.normal(40 + 15 * sample, 10, (16, 16, 3)).astype(np.uint8)
            Image.fromarray(pixels).save(folder / "photos" / f"{shot}{sample}.png")
            lines.append(f"{shot}{sample}.png,{10.5 + sample},s{sample}")
    (folder / 'my "sheet".csv').write_text("\n".join(lines))
    keys = [f'data.labels={folder / "my "}"sheet".csv', "data.label_column=moisture", "data.group_column=sample"]
    return folder / "photos", keys


def train(shots, run, *overrides, **options):
    return torchcorn.train("corn-moisture", shots[0], run, [*SHORT, *shots[1], *overrides], **options)


def test_each_sample_is_scored_by_a_model_that_never_saw_it(cli, shots, tmp_path, monkeypatch):
    trained_on = []

    def spy(state, stage, *rest):
        trained_on.append(set(stage.job.train.targets))
        run_loop(state, stage, *rest)

    for caller in ("folds", "train"):
        monkeypatch.setattr(f"torchcorn.training.{caller}.run_loop", spy)
    photos, (sheet, *keys) = shots
    labels = ["--labels", sheet.partition("=")[2]]
    result = cli(
        "train",
        "corn-moisture",
        "--data",
        photos,
        "--run",
        tmp_path,
        *labels,
        *sets([*SHORT, *keys, "train.correct_slope=false"]),
    )
    assert "of 10 samples, out of fold" in result.stdout
    *folds, final = trained_on
    assert len(final) == 10 and sorted(value for fold in folds for value in final - fold) == sorted(final)
    verdicts = out_of_fold_verdicts(open_checkpoint(tmp_path).info)
    for number, fold in enumerate(folds, start=1):
        rows = torchcorn.predict(tmp_path / "folds" / str(number), photos)
        left_out = [row["value"] for row in rows if 10.5 + int(row["file"][-5]) not in fold]
        stored = verdicts["said"][~np.isin(verdicts["target"], list(fold))]
        np.testing.assert_allclose(sorted(stored), sorted(left_out), rtol=1e-4)


@pytest.mark.parametrize("lean", [0.9, 0.5, 1.1])
def test_answers_that_lean_inwards_are_stretched_wherever_the_model_is_served(shots, tmp_path, monkeypatch, lean):
    monkeypatch.setattr(
        "torchcorn.training.train.cross_validate", lambda stage, *_: 15 + lean * (stage.job.train.targets - 15)
    )
    train(shots, tmp_path / "plain", "train.correct_slope=false")
    score, stretch = train(shots, tmp_path / "run")["test"], {0.9: 1 / 0.9, 0.5: 1.2, 1.1: 1}[lean]
    assert score["mae"] == pytest.approx(2.5 * abs(1 - lean * stretch), abs=1e-9)
    pixels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    expected = 15 + stretch * (torchcorn.load(tmp_path / "plain")(pixels) - 15)
    torch.testing.assert_close(torchcorn.load(tmp_path / "run")(pixels), expected)
    if lean == 0.9:  # Each of these exports must match the run, or it is not written.
        for name in ("model.pt", "model.py"):
            torchcorn.export(tmp_path / "run", tmp_path / name)
        plain, stretched = (saver_tensors(open_checkpoint(tmp_path / run)) for run in ("plain", "run"))
        head = next(name for name, tensor in plain.items() if tensor.ndim == 2)
        np.testing.assert_allclose(stretched[head], stretch * plain[head], rtol=1e-5)


def test_no_sample_has_a_say_in_its_own_stretch(value_run):
    true = np.arange(-5.0, 6)
    said = np.where(true == 5, 4, true)
    stretch, verdicts = corrected(judge(open_checkpoint(value_run[0]).info.card, said, true), 0)
    assert stretch == pytest.approx(np.linalg.lstsq(said[:, None], true)[0][0]) and stretch > 1.03
    assert verdicts["said"][-1] == 4 and verdicts["said"][0] < -5.1


def test_folds_resume_wherever_they_stop(shots, tmp_path):
    def stop_at(*place):
        def listen(row):
            if (row.get("fold"), row["step"]) == place:
                raise ZeroDivisionError

        return listen

    def module(seed):
        torch.manual_seed(seed)
        return Residual(1)

    whole = train(shots, tmp_path / "whole", "train.folds=2", module=module(0))
    for seed, place in enumerate([(1, 2), (2, 4), (None, 5)]):  # Only the first instance's weights count.
        with pytest.raises(ZeroDivisionError):
            train(shots, tmp_path / "parts", "train.folds=2", module=module(seed), on_metrics=stop_at(*place))
        with pytest.raises(torchcorn.InputError, match=r"train\.folds was 2 and is now 3"):
            train(shots, tmp_path / "parts", "train.folds=3", module=module(9))
    assert train(shots, tmp_path / "parts", module=module(9))["test"] == whole["test"]
    torch.testing.assert_close(
        *(open_checkpoint(tmp_path / run).averages for run in ("whole", "parts")), rtol=0, atol=0
    )
    assert_same_run(tmp_path / "whole/folds/2", tmp_path / "parts/folds/2")
    shutil.rmtree(tmp_path / "parts/folds")
    assert train(shots, tmp_path / "parts", module=module(9))["test"] == whole["test"]


def test_a_run_that_began_without_folds_or_asks_for_a_test_split_has_none(shots, tmp_path):
    train(shots, tmp_path / "off", "train.folds=0", "train.steps=1")
    results = [train(shots, tmp_path / "off", "train.steps=2"), train(shots, tmp_path / "asked", "data.test=0.3")]
    assert [result["test"]["samples"] for result in results] == [3, 3]
    assert not list(tmp_path.glob("*/folds"))


def test_a_validation_share_beside_folds_is_refused(shots, tmp_path):
    with pytest.raises(torchcorn.InputError, match=r"data\.validation does nothing without train\.folds=0"):
        train(shots, tmp_path / "both", "train.folds=2", "data.validation=0.2")
    # The bundled recipe's own share gives way, and the run's recipe.toml both resumes it and starts another.
    keys = [key for key in [*SHORT, *shots[1], "train.folds=2", "train.steps=1"] if "data.validation" not in key]
    torchcorn.train("corn-moisture", shots[0], tmp_path / "run", keys)
    for run in ("run", "again"):
        assert torchcorn.train(tmp_path / "run/recipe.toml", shots[0], tmp_path / run)["test"]["samples"] == 10


def test_the_folds_of_an_import_start_from_its_weights(shots, value_run, tmp_path):
    trained = open_checkpoint(value_run[0])
    imported = Checkpoint(0, RunInfo(recipe=trained.info.recipe, card=trained.info.card), trained.weights)
    Run(tmp_path).save(replace(imported, step=5))
    Run(tmp_path).origin_file.touch()
    train(shots, tmp_path, "train.folds=2", "optimizer.learning_rate=1e-12")
    for run in (tmp_path, tmp_path / "folds/1"):
        torch.testing.assert_close(open_checkpoint(run).weights["conv1.weight"], trained.weights["conv1.weight"])


def test_an_import_of_several_values_is_refused_before_any_packing(shots, value_run, tmp_path):
    info = open_checkpoint(value_run[0]).info
    Run(tmp_path).save(Checkpoint(0, RunInfo(recipe=info.recipe, card=structs.replace(info.card, value_count=3)), {}))
    with pytest.raises(torchcorn.InputError, match=r"3 values for each image.*model\.py"):
        train(shots, tmp_path)
