import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchcorn
from tests.helpers import TINY, make_photos, sets
from torchcorn.recipe.files import load_recipe
from torchcorn.records.format.writing import encode_example, write_records
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.runs.metrics import read_metrics
from torchcorn.training.job import prepare_job
from torchcorn.training.optimizer import make_scheduler


def bare_records(path, labels):
    """The original's records: no manifest, no shape and no names. Brightness gives the label away."""
    noise = np.random.default_rng(0).integers(20, size=(len(labels), 768))
    images = (noise + 60 * np.array(labels)[:, None]).astype(np.uint8)
    write_records(path, map(encode_example, map(bytes, images), labels))
    return path


def test_photos_become_a_model_that_knows_them(colour_run):
    rows = read_metrics(colour_run / "metrics.jsonl")
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 31))
    assert [row["step"] for row in rows if row["split"] == "validation"] == [10, 20, 30]
    assert (rows[-1]["split"], rows[-1]["count"], rows[-1]["accuracy"]) == ("test", 12, 1.0)
    assert torchcorn.load(colour_run).classes == ["blue", "green", "red"]
    assert load_recipe(colour_run / "recipe.toml") == open_checkpoint(colour_run).info.recipe


def test_retention_last_step_and_callback(colour_photos, tmp_path):
    rows, before = [], torch.get_rng_state()
    torchcorn.train("corn", colour_photos, tmp_path, [*TINY, "train.steps=11", "train.save_every=2"], rows.append)
    assert list(Run(tmp_path).checkpoints()) == [8, 10, 11]
    assert [row | {"version": 1} for row in rows] == read_metrics(tmp_path / "metrics.jsonl")
    assert torch.equal(torch.get_rng_state(), before)


def test_records_without_a_manifest_take_supplied_names(cli, tmp_path):
    records = bare_records(tmp_path / "old.tfrecords", sorted([0, 1, 2] * 10))
    output = cli("train", "corn", "--data", records, "--run", tmp_path / "a", *sets(TINY), "--json")
    assert json.loads(output.stdout)["test"] is None
    assert torchcorn.load(tmp_path / "a").classes == ["0", "1", "2"]
    torchcorn.train("corn", records, tmp_path / "b", [*TINY, "data.classes=[dry,damp,wet]"])
    assert torchcorn.load(tmp_path / "b").classes == ["dry", "damp", "wet"]


def test_old_records_and_a_list_of_values_train_a_regression(tmp_path):
    records = bare_records(tmp_path / "old.tfrecords", [0, 1, 2] * 10)
    with pytest.raises(torchcorn.InputError, match=r"data\.classes"):
        torchcorn.train("corn-moisture", records, tmp_path / "run", TINY)
    values = ["data.classes=[30.6, 20, 11.8]", "schedule.steps=150"]
    torchcorn.train("corn-moisture", records, tmp_path / "run", [*TINY, *values])
    scores = torchcorn.evaluate(tmp_path / "run", records)
    assert [row["level"] for row in scores["per_level"]] == [11.8, 20, 30.6]
    assert scores["mae"] < scores["baseline_mae"] / 3


@pytest.mark.parametrize(("labels", "overrides"), [([0, 1, -100], []), ([0, 1, 2], ["data.classes=[a,b]"])])
def test_a_label_out_of_range_is_named(tmp_path, labels, overrides):
    records = bare_records(tmp_path / "bad.tfrecords", labels)
    with pytest.raises(torchcorn.InputError, match=r"bad\.tfrecords, record 2 .*label"):
        torchcorn.train("corn", records, tmp_path / "run", [*TINY, *overrides])


def test_collapse_is_said_plainly_and_exits_0(cli, colour_photos, tmp_path):
    dead = sets([*TINY, "model.layers.dense1.bias=-1000", "train.steps=2"])
    result = cli("train", "corn", "--data", colour_photos, "--run", tmp_path, *dead, "--json")
    assert "gives one answer" in result.stderr
    assert json.loads(result.stdout)["collapsed"]


def test_nan_stops_and_keeps_the_last_good_checkpoint(cli, colour_photos, tmp_path):
    wild = sets([*TINY, "optimizer.type=sgd", "optimizer.learning_rate=1e4", "train.save_every=1"])
    result = cli("train", "corn", "--data", colour_photos, "--run", tmp_path, *wild, exit_code=1)
    assert "NaN" in result.stderr
    checkpoint = open_checkpoint(tmp_path)
    assert f"step {checkpoint.step}, is kept" in result.stderr
    assert all(weight.isfinite().all() for weight in checkpoint.weights.values())


def test_class_weights_decide_between_classes_that_look_alike(tmp_path):
    records = tmp_path / "alike.tfrecords"
    write_records(records, (encode_example(bytes(4), label) for label in [0] * 18 + [1] * 2))
    common = ["data.validation_first=0", "train.batch_size=20", "train.steps=200"]

    def rare_share(name, *overrides):
        torchcorn.train("mnist-softmax", records, tmp_path / name, [*common, *overrides])
        return torchcorn.load(tmp_path / name)(torch.zeros(1, 1, 2, 2, dtype=torch.uint8)).softmax(1)[0, 1].item()

    assert rare_share("plain") == pytest.approx(0.1, abs=0.01)
    assert rare_share("balanced", "loss.class_weights=balanced") == pytest.approx(0.5, abs=0.01)
    assert rare_share("given", "loss.class_weights=[1, 3]") == pytest.approx(0.25, abs=0.01)


def test_validation_keeps_a_samples_shots_together(tmp_path):
    for sample in range(5):
        make_photos(tmp_path / "photos", count=3, seed=sample)
    torchcorn.pack(tmp_path / "photos", tmp_path / "records", size=16, test=0, group=r"^\d+")
    job = prepare_job(load_recipe("corn", TINY), tmp_path / "records", tmp_path)
    trained, held = (
        {part.dataset.names[at].split("/")[1][0] for at in part.records} for part in (job.train, job.validation)
    )
    assert len(held) == 1 and len(trained - held) == 4


def test_a_glob_over_training_and_test_records_is_refused(colour_photos, tmp_path):
    torchcorn.pack(colour_photos, tmp_path / "records", size=16)
    with pytest.raises(torchcorn.InputError, match=r"also test\.tfrecords"):
        torchcorn.train("corn", tmp_path / "records" / "*.tfrecords", tmp_path / "run", TINY)


def test_bfloat16_trains_and_keeps_float32_weights(colour_photos, tmp_path):
    result = torchcorn.train("corn", colour_photos, tmp_path, [*TINY, "train.precision=bfloat16"])
    assert result["test"]["accuracy"] == 1
    assert open_checkpoint(tmp_path).weights["conv1.weight"].dtype == torch.float32


def test_batch_norm_statistics_describe_the_averaged_weights(colour_photos, tmp_path):
    plain = ["augment.shift=0", "augment.flip_left_right=false", "data.validation=0", "train.steps=9"]
    torchcorn.train("cifar10", colour_photos, tmp_path, [*TINY, *plain])
    network = torchcorn.load(tmp_path).network
    images, _ = next(torchcorn.TFRecordDataset(next((tmp_path / "packed").iterdir())).batches(100))
    means = network.conv1(images * (4 / 255) - 2).mean((0, 2, 3))
    torch.testing.assert_close(network.batch_norm1.running_mean, means)
    assert not torch.allclose(open_checkpoint(tmp_path).weights["batch_norm1.running_mean"], means, atol=1e-3)


@pytest.mark.parametrize("period", [5, 2.5])
def test_staircase_decay_for_whole_and_fractional_periods(period):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)
    schedule = load_recipe("corn-tutorial", [f"schedule.decay_every={period}"]).schedule
    scheduler, rates = make_scheduler(optimizer, schedule, 0), []
    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert isinstance(scheduler, torch.optim.lr_scheduler.StepLR) == (period == 5)
    np.testing.assert_allclose(rates, 0.1 * 0.99 ** np.floor(np.arange(20) / period), rtol=1e-14)


@pytest.mark.parametrize("order", ["tensorflow, torchcorn", "torchcorn.training.train, tensorflow"])
def test_trains_in_one_process_with_tensorflow(colour_photos, tmp_path, order):
    program = (
        f"import sys, {order}\n"
        f"result = torchcorn.train('corn', *sys.argv[1:], {[*TINY, 'train.kernels=fused', 'train.steps=2']})\n"
        "print(result['step'], tensorflow.add(1, 2).numpy())"
    )
    done = subprocess.run([sys.executable, "-c", program, colour_photos, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "2 3"), done.stderr
