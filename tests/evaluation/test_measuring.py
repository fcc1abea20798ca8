"""A lab's whole job on generated heaps: scores by sample, intervals, sheets, and photos that get no trust."""

import json

import numpy as np
import openpyxl
import pytest
from PIL import Image

import torchcorn
from tests.evaluation.making import noise, save, train
from tests.records.making import encoded


def heap(share, random):
    """Coarse specks, of which this share are brown and the rest yellow."""
    is_brown = random.random((8, 8, 1)) < share
    specks = np.where(is_brown, (110, 70, 30), (190, 160, 40)) * random.uniform(0.8, 1.1, (8, 8, 1))
    return specks.repeat(2, 0).repeat(2, 1).astype(np.uint8)


def heaps(folder, names, random):
    shares = dict(zip(names, random.uniform(0.3, 0.6, len(names)).round(3), strict=True))
    for name, share in shares.items():
        for shot in range(1, 5):
            save(folder / f"{name}_{shot}.png", heap(share, random))
    rows = "".join(f"{name},{100 * share:.1f}\n" for name, share in shares.items())
    (folder / "lab.csv").write_text(f"Sample,Brown (%)\n{rows}")
    return {name: 100 * share for name, share in shares.items()}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("lab"), np.random.default_rng(0)
    heaps(folder / "photos", [f"S{number}" for number in range(30)], random)
    truth = heaps(folder / "new", [f"{number:03}" for number in range(40)], random)
    layers = 'model.layers=[{type="global_pool"},{type="dense"}]'
    keys = ["input.range=[-8,8]", "schedule.steps=60", "optimizer.learning_rate=0.05", "train.batch_size=16"]
    result = train(folder / "photos", folder / "run", "model.task=regression", "data.size=16", layers, *keys)
    torchcorn.export(folder / "run", folder / "model.pt")
    return folder, truth, result["test"]


def test_train_evaluate_and_report_give_the_out_of_fold_score(lab):
    folder, _, test = lab
    assert (test["scored"], test["samples"], test["count"]) == ("out-of-fold", 30, 120)
    assert test["mae_interval"][0] < test["mae"] < test["mae_interval"][1] < test["baseline_mae"]
    for model in ("run", "model.pt"):
        scores = torchcorn.evaluate(folder / model, folder / "photos")
        assert (scores["scored"], scores["mae"]) == ("out-of-fold", test["mae"])
    page = torchcorn.report(folder / "run").read_text(encoding="utf-8")
    parts = ["<h1>Brown (%)", "30 independent samples", "5 folds", f"{test['mae']:.3g} on average (95% interval"]
    parts += ["Baseline", "Predicted against true", "Bias over the range", "12% darker", "learning rate by step"]
    assert sorted(parts, key=page.index) == parts


def test_a_score_averages_each_samples_shots_as_predict_does(lab):
    folder, truth, _ = lab
    photos, samples = (torchcorn.predict(folder / "model.pt", folder / "new", by_sample=by) for by in (False, True))
    assert [(row["sample"], row["shots"]) for row in samples] == [(name, 4) for name in truth]
    means = np.reshape([row["value"] for row in photos], (40, 4)).mean(1)
    assert [row["value"] for row in samples] == pytest.approx(means)
    scores = torchcorn.evaluate(folder / "run", folder / "new")
    assert (scores["samples"], scores["count"], scores["scored"]) == (40, 160, "held-out")
    assert scores["mae"] == pytest.approx(np.abs(means - list(truth.values())).mean(), rel=1e-4)
    assert np.mean([row["low"] < truth[row["sample"]] < row["high"] for row in samples]) >= 0.75
    assert samples[0]["high"] - samples[0]["low"] < photos[0]["high"] - photos[0]["low"]
    assert np.mean([bool(row["unfamiliar"]) for row in photos]) <= 0.05


@pytest.mark.parametrize("model", ["run", "model.pt"])
def test_unfamiliar_photos_are_flagged_with_their_reason(lab, model):
    usual = heap(0.45, np.random.default_rng(1))
    cases = [
        (usual, ""),
        (usual * 0, "a blank frame"),
        (noise(0, 16) // 64 + 200, "a blank frame"),
        (noise(0, 16), "another subject"),
        (usual // 2, "other lighting: darker"),
        ((usual * (1, 1, 2.5)).astype(np.uint8), "other lighting"),
    ]
    rows = torchcorn.predict(lab[0] / model, [Image.fromarray(pixels) for pixels, _ in cases])
    assert [row["unfamiliar"][: len(reason) or None] for row, (_, reason) in zip(rows, cases, strict=True)] == [
        reason for _, reason in cases
    ]


def test_an_answer_far_outside_the_range_is_flagged(lab):
    random = np.random.default_rng(1)
    rows = torchcorn.predict(lab[0] / "run", [encoded(heap(0.74, random)) for _ in range(20)])
    far = [row["unfamiliar"] for row in rows if row["value"] > 67]
    assert all(far) and any("far outside the training range" in reason for reason in far)


def test_a_classifier_flags_too(colour_run):
    rows = torchcorn.predict(colour_run, [Image.new("RGB", (20, 20)), Image.linear_gradient("L")])
    assert [row["unfamiliar"][:13] for row in rows] == ["a blank frame", "another subje"]


def test_answers_go_to_a_workbook_with_names_as_text(lab, cli, tmp_path):
    usual = heap(0.45, np.random.default_rng(1))
    for name, pixels in (("007_1", usual), ("007_2", usual * 0), ("=1+1_1", usual), ("1e5_1", usual)):
        save(tmp_path / "new" / f"{name}.png", pixels)
    command = ["predict", lab[0] / "run", tmp_path / "new", "--by-sample", "--out"]
    rows = json.loads(cli(*command, tmp_path / "answers.xlsx", "--json").stdout)
    headings, *cells = openpyxl.load_workbook(tmp_path / "answers.xlsx").active.rows
    assert [cell.value for cell in headings] == ["sample", "shots", "value", "low", "high", "unfamiliar"]
    assert [(row[0].value, row[0].data_type) for row in cells] == [("007", "s"), ("1e5", "s"), ("=1+1", "s")]
    assert [row[2].value for row in cells] == pytest.approx([row["value"] for row in rows])
    assert cells[0][5].value == "1 of 2 shots: a blank frame"
    assert "3 answers" in cli(*command, tmp_path / "answers.csv").stdout
    assert "'=1+1,1," in (tmp_path / "answers.csv").read_text()
    assert ".xlsx or a .csv" in cli(*command, tmp_path / "answers.xls", exit_code=2).stderr


@pytest.mark.slow
def test_a_model_of_real_heaps_flags_other_subjects(shared_data, tmp_path):
    train(shared_data / "corn-count", tmp_path / "run", "model.task=regression", "data.size=128")
    strangers = [shared_data / "tfrecords" / "imgraw_lchenyao_dog_train.tfrecords", shared_data / "corn-varieties"]
    for source, least, most in [*((each, 1, 1) for each in strangers), (shared_data / "corn-count" / "test", 0, 0.05)]:
        reasons = [row["unfamiliar"] for row in torchcorn.predict(tmp_path / "run", source)]
        assert least <= np.mean([reason.startswith(("another", "other")) for reason in reasons]) <= most
