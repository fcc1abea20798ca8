"""Files that each release wrote, from generated pixels. They must open in every later release, so never renew them.

Each has records, a run that was stopped at step 6 of 10, and that run's exports. Since 0.2.0 there is also `lab`, a
cross-validated regression from a sheet, and `imported`, which was made from the recording in `tf1-golden`.
"""

import gzip
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import torchcorn
from tests.helpers import logged

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ["0.1.0", "0.2.0"]

every_release = pytest.mark.parametrize("release", RELEASES, indirect=True)
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def release(request, tmp_path):
    folder = shutil.copytree(FIXTURES / f"release-{request.param}", tmp_path / "release")
    for packed in folder.glob("*.gz"):  # A .pt2 is mostly JSON, and would be half of all the bytes.
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text())[key]


def assert_logits(model, records, folder):
    images, _ = torchcorn.TFRecordDataset(records).gather([0, 1])
    torch.testing.assert_close(model(images), torch.tensor(expected(folder, "logits")), rtol=1e-4, atol=1e-5)


def assert_losses(run, folder):
    assert [loss for _, loss in logged(run)] == pytest.approx(expected(folder, "losses"), rel=1e-4)


def assert_holds(found, stored):
    for key, value in stored.items():
        assert found[key] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-4)), key


def assert_lab_results(model, lab):
    assert_holds(torchcorn.evaluate(model, lab / "photos"), expected(lab, "scores"))
    for kind in ("photos", "samples"):
        rows = torchcorn.predict(model, lab / "new", by_sample=kind == "samples")
        for row, stored in zip(rows, expected(lab, kind), strict=True):
            assert_holds(row, stored)


def test_a_release_leaves_its_files_here():
    assert torchcorn.__version__ in RELEASES or ".dev" in torchcorn.__version__


@every_release
@pytest.mark.parametrize("name", ["run", "model.pt", "model.pt2", "model.onnx"])
def test_a_model_gives_the_same_answers(release, name):
    predictor = torchcorn.load(release / name)
    assert predictor.classes == ["blue", "green", "red"]
    assert_logits(predictor, release / "records" / "test.tfrecords", release)
    scores = torchcorn.evaluate(release / name, release / "records")
    assert (scores["scored"], scores["count"]) == ("held-out", 6)


@every_release
def test_a_run_can_be_exported_again(release):
    again = runpy.run_path(torchcorn.export(release / "run", release / "again.py"))["load"]()
    assert_logits(again, release / "records" / "test.tfrecords", release)


@every_release
def test_a_stopped_run_resumes_on_the_same_course(release):
    run, rows = release / "run", []
    torchcorn.train(run / "recipe.toml", release / "records", run, ["train.steps=10"], rows.append)
    assert rows[0]["step"] == 7
    assert_losses(run, release)
    assert "Confusion matrix" in torchcorn.report(run).read_text(encoding="utf-8")


@since_0_2
def test_exported_source_still_runs(release):
    assert_logits(runpy.run_path(release / "model.py")["load"](), release / "records" / "test.tfrecords", release)


@since_0_2
@pytest.mark.parametrize("name", ["run", "model.pt"])
def test_a_regression_keeps_its_out_of_fold_score_its_intervals_and_its_flags(release, name):
    assert_lab_results(release / "lab" / name, release / "lab")


@since_0_2
def test_a_cross_validation_resumes_within_its_second_fold(release):
    lab, rows = release / "lab", []
    torchcorn.train(lab / "run" / "recipe.toml", lab / "photos", lab / "stopped", on_metrics=rows.append)
    assert (rows[0]["fold"], rows[0]["step"]) == (2, 20)
    assert_lab_results(lab / "stopped", lab)


@since_0_2
def test_an_import_gives_the_same_answers_and_trains_on(release, golden):
    run, records = release / "imported", golden / "train.tfrecords"
    assert_logits(torchcorn.load(run), records, run)
    torchcorn.train(run / "recipe.toml", records, run, ["train.steps=13", "train.log_every=1"])
    assert_losses(run, run)


@pytest.mark.slow
@since_0_2
def test_an_import_can_still_be_compared_with_its_original(release, golden, tensorflow_python):
    result = torchcorn.compare(release / "imported", golden / "train.tfrecords", original=golden)
    assert result["passed"] and result["layers"]
