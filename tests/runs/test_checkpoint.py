import random

import pytest
import torch

from torchcorn import InputError
from torchcorn.runs import checkpoint as checkpoints
from torchcorn.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint, write_checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.runs.metrics import read_metrics


@pytest.fixture
def small(colour_run):
    weights = {"a.weight": torch.randn(3, 2), "b.count": torch.tensor(4)}
    return Checkpoint(7, open_checkpoint(colour_run).info, weights, optimizer={"a.weight/step": torch.tensor(7.0)})


def test_any_flipped_bit_or_cut_reads_as_damage(small, tmp_path):
    path = tmp_path / "step.safetensors"
    write_checkpoint(path, small)
    whole, chance = path.read_bytes(), random.Random(0)
    torch.testing.assert_close(read_checkpoint(path).weights, small.weights)
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << chance.randrange(8)
        for damaged in (flipped, whole[:position]) if position % 16 == 0 else (flipped,):
            path.write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint):
                read_checkpoint(path)


def test_a_newer_checkpoint_is_refused_and_not_taken_for_damage(small, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "CHECKPOINT_VERSION", 3)
        Run(tmp_path).save(small)
    with pytest.raises(InputError, match=r"checkpoint format 3.*Upgrade"):
        Run(tmp_path).newest()


def test_metrics_survive_half_a_line_and_refuse_a_newer_format(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1, "split": "train", "version": 1}\n{"step": 2, "spl')
    assert [row["step"] for row in read_metrics(path)] == [1]
    path.write_text('{"version": 2}\n')
    with pytest.raises(InputError, match="Upgrade"):
        read_metrics(path)


def test_another_programs_log_is_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(InputError, match="another run folder"), Run(tmp_path).lock():
        pass
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"
