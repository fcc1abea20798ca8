import pytest

import torchcorn
from tests.helpers import TINY, assert_same_run
from tests.records.s3 import s3, s3_server  # noqa: F401


def test_training_from_s3_gives_the_same_weights_as_from_disk(s3, colour_photos, tmp_path):  # noqa: F811
    torchcorn.pack(colour_photos, tmp_path / "records", size=16)
    address = s3.upload(tmp_path / "records")
    s3.server.drop = "train.tfrecords"
    with pytest.raises(torchcorn.InputError, match=r"train\.tfrecords"):
        torchcorn.train("corn", address, tmp_path / "remote", TINY)
    with pytest.raises(torchcorn.InputError, match="absent"):
        torchcorn.train("corn", s3.url("absent.tfrecords"), tmp_path / "remote", TINY)
    s3.server.drop = None
    torchcorn.train("corn", address, tmp_path / "remote", TINY)
    torchcorn.train("corn", tmp_path / "records", tmp_path / "local", TINY)
    assert_same_run(tmp_path / "local", tmp_path / "remote")
    assert torchcorn.evaluate(tmp_path / "remote", address)["count"] == 12
    assert "Confusion matrix" in torchcorn.report(tmp_path / "remote").read_text(encoding="utf-8")
