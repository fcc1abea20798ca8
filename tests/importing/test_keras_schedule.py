"""An imported Keras model trains on at the rates that Keras's ExponentialDecay gives."""

import numpy as np
import pytest

import torchcorn
from tests.records.making import pictures, raw_records, write
from tests.tf_files.forms import edit_config, forms_fixture  # noqa: F401


@pytest.mark.parametrize("staircase", [False, True])
def test_exponential_decay(forms, tmp_path, staircase):
    def edit(config):
        decay = {"initial_learning_rate": 0.02, "decay_steps": 3, "decay_rate": 0.5, "staircase": staircase}
        rate = {"module": "keras.optimizers.schedules", "class_name": "ExponentialDecay", "config": decay}
        config["compile_config"]["optimizer"]["config"]["learning_rate"] = rate

    source, run, rows = edit_config(forms / "keras3-stepped.keras", tmp_path / "m.keras", edit), tmp_path / "run", []
    torchcorn.import_tf(source, run, pixel_range=(0, 255))
    write(data := tmp_path / "train.tfrecords", raw_records(pictures(6, (12, 12, 3)), [0, 1, 2] * 2))
    overrides = ["train.steps=8", "train.batch_size=2", "train.log_every=1", "train.kernels=stock"]
    torchcorn.train(run / "recipe.toml", data, run, overrides, rows.append)
    periods = np.arange(8) // 3 if staircase else np.arange(8) / 3
    assert [row["learning_rate"] for row in rows] == pytest.approx(0.02 * 0.5**periods)
