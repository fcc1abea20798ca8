import json

import pytest

from torchcorn.demo.drawing import MOISTURE_LEVELS, draw_photos


def test_drawing_is_repeatable(tmp_path):
    for name in ("a", "b"):
        draw_photos(tmp_path / name, 2, seed=0)
    first, second = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/*/generated-*"))] for name in "ab")
    assert first == second and len(set(first)) == 2 * len(MOISTURE_LEVELS)


def test_the_demo_leaves_other_files_alone(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    assert "already holds" in cli("demo", "--out", tmp_path, exit_code=2).stderr


@pytest.mark.slow  # `make check-wheel` runs it too.
def test_the_demo_learns_its_ten_levels(cli, tmp_path):
    result = json.loads(cli("demo", "--out", tmp_path, "--json").stdout)
    assert result["test"]["accuracy"] >= 0.9
    assert [row["class"] for row in result["test"]["per_class"]] == list(MOISTURE_LEVELS)
