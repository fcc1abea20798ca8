import errno

import pytest

from torchcorn.atomic import atomic_path


def test_a_dead_writers_leftovers_go_and_a_living_writers_stay(tmp_path):
    target = tmp_path / "model [1].pt"
    (tmp_path / ".model [1].pt.0123abcd.partial").write_text("half")
    with atomic_path(target) as slow:
        slow.write_text("slow")
        with atomic_path(target) as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


@pytest.mark.parametrize("names_the_partial", [False, True])
def test_a_failed_write_names_the_target_and_leaves_nothing(tmp_path, names_the_partial):
    target = tmp_path / "new" / "folders" / ("long" * 62)
    with pytest.raises(OSError, match="No space") as error, atomic_path(target) as partial:
        raise OSError(errno.ENOSPC, "No space left on device", *[str(partial)] * names_the_partial)
    assert error.value.filename == str(target)
    assert not list(tmp_path.iterdir())
