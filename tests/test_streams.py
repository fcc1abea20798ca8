"""Commands whose output is cut short, or goes to a narrow code page."""

import json
import os
import sys

import pytest
from click.testing import CliRunner

from tests.helpers import TINY, make_photos, sets, start
from torchcorn.cli.main import main
from torchcorn.runs.folder import open_checkpoint


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_training_goes_on_when_nobody_reads(colour_photos, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    process = start("train", "corn", "--data", colour_photos, "--run", tmp_path, *sets(TINY), stdout=writing)
    os.close(writing)
    assert process.wait(300) == 141
    assert open_checkpoint(tmp_path).step == 30


def test_names_stay_distinct_in_a_windows_code_page(cli, tmp_path):
    cli("pack", make_photos(tmp_path / "photos", ("干", "湿"), count=3), tmp_path / "records", "--size", 8)
    table, text = (
        CliRunner("cp1252").invoke(main, ["inspect", str(tmp_path / "records"), *flag], catch_exceptions=False)
        for flag in ([], ["--json"])
    )
    assert r"\u5e72" in table.stdout and r"\u6e7f" in table.stdout
    assert "干" in str(json.loads(text.stdout_bytes))
