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
    result = cli("train", "corn-moisture", "--data", photos, "--run", tmp_path, *labels, *sets([*SHORT, *keys]))
    assert "of 10 samples, out of fold" in result.stdout
    *folds, final = trained_on
    assert len(final) == 10 and sorted(value for fold in folds for value in final - fold) == sorted(final)
    verdicts = out_of_fold_verdicts(open_checkpoint(tmp_path).info)
    for number, fold in enumerate(folds, start=1):
        rows = torchcorn.predict(tmp_path / "folds" / str(number), photos)
        left_out = [row["value"] for row in rows if 10.5 + int(row["file"][-5]) not in fold]
        stored = verdicts["said"][~np.isin(verdicts["target"], list(fold))]
        np.testing.assert_allclose(sorted(stored), sorted(left_out), rtol=1e-4)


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
