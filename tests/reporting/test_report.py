import re
import shutil
import sys
from html import unescape

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchcorn
from tests.helpers import TINY, logged, make_photos
from torchcorn.runs.folder import Run


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such names")
def test_the_page_is_offline_and_names_stay_text(tmp_path):
    names = ('<b>&"=1+1', "湿玉米", "plain")
    photos = make_photos(tmp_path / "photos", names)
    torchcorn.train("corn", photos, tmp_path / "run", TINY)
    other = make_photos(tmp_path / "other", names, seed=1)
    (other / names[0] / "1-0.png").rename(other / names[1] / "<script>misfiled.png")
    page = torchcorn.report(tmp_path / "run", data=other).read_text(encoding="utf-8")
    assert "<script" not in page and names[0] not in page
    assert all(name in unescape(page) for name in (*names, "<script>misfiled.png"))
    assert page.count("<figure>") == 1
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', page))


def test_several_runs_share_a_page(cli, colour_run, value_run, tmp_path):
    cli("report", colour_run, value_run[0], "--out", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert "Confusion matrix" in page and "Predicted against true" in page and "learning_rate" in page


def test_without_its_data_a_run_keeps_its_curves_and_logged_score(colour_run, tmp_path, caplog):
    run = shutil.copytree(colour_run, tmp_path / "run", ignore=shutil.ignore_patterns("packed"))
    page = torchcorn.report(run).read_text(encoding="utf-8")
    assert "accuracy 100.00%" in page and "Confusion matrix" not in page
    assert "--data" in caplog.text


def test_tensorboard_reads_each_step_once_after_a_resume(colour_run, colour_photos, tmp_path):
    run = shutil.copytree(colour_run, tmp_path / "run")
    Run(run).checkpoints()[30].unlink()
    torchcorn.train("corn", colour_photos, run, TINY)
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == logged(run)
    assert [event.step for event in events.Scalars("validation/accuracy")] == [10, 20, 30]
    assert len(events.Scalars("train/learning_rate")) == 30
    assert (events.Images("inputs")[0].width, events.Images("inputs")[0].height) == (8 * 16, 16)
    assert [(node.name, *node.input) for node in events.Graph().node[:2]] == [("images",), ("conv1", "images")]


def test_the_quantity_can_be_named_after_training(value_run, tmp_path):
    page = torchcorn.report(value_run[0], tmp_path / "page.html", overrides=["data.quantity=Moisture (%)"])
    assert "Moisture (%) from photos" in page.read_text(encoding="utf-8")
