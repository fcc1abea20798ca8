"""A start that fails changes nothing, and a run that fails keeps its steps."""

import errno
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch

import torchcorn
from tests.helpers import TINY, assert_same_run, sets
from torchcorn.recipe import files
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training import resume


def train(photos, run, *overrides, **options):
    return torchcorn.train("corn", photos, run, [*TINY, *overrides], **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def run(colour_run, tmp_path):
    return Path(shutil.copytree(colour_run, tmp_path / "run"))


@pytest.mark.parametrize(
    ("place", "error", "message"),
    [
        ("safetensors.torch.load", MemoryError(), "not enough memory"),
        ("torch.frombuffer", RuntimeError("DefaultCPUAllocator: can't allocate memory"), "not enough memory"),
        ("pathlib.Path.read_bytes", PermissionError(errno.EACCES, "Permission denied", "step-30"), "Permission"),
        ("pathlib.Path.read_bytes", OSError(errno.EIO, "Input/output error"), "Input/output"),
        ("pathlib.Path.iterdir", PermissionError(errno.EACCES, "Permission denied", "checkpoints"), "Permission"),
        ("torchcorn.training.loop.train_step", MemoryError(), "not enough memory"),
    ],
)
def test_a_failure_is_no_damage_and_changes_nothing(cli, colour_photos, run, monkeypatch, place, error, message):
    def fail(*_, **__):
        raise error

    Run(run).checkpoints()[30].write_bytes(b"really damaged")
    before = contents(run)
    with monkeypatch.context() as patch:
        patch.setattr(place, fail)
        assert message in cli("train", "corn", "--data", colour_photos, "--run", run, *sets(TINY), exit_code=2).stderr
    assert contents(run) == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_too_little_address_space_for_a_checkpoint_is_a_memory_error(colour_run, tmp_path):
    import resource

    size, before = 2**27, resource.getrlimit(resource.RLIMIT_AS)
    large = Checkpoint(1, open_checkpoint(colour_run).info, {"weight": torch.zeros(size, dtype=torch.uint8)})
    Run(tmp_path).save(large)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size * 3 // 2, before[1]))
    try:
        for work in (Run(tmp_path).newest, lambda: Run(tmp_path).save(large)):
            with pytest.raises(MemoryError):
                work()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_checkpoint_on_a_disk_that_is_away_is_no_damage(colour_photos, run):
    newest = Run(run).checkpoints()[30]
    newest.unlink()
    newest.symlink_to(run / "unmounted" / newest.name)
    with pytest.raises(FileNotFoundError):
        train(colour_photos, run)
    assert newest.is_symlink()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batch_size=1000000", "data.size=256"], r"1,000,000 images needs about.*Lower train\.batch_size"),
        (["data.size=500000"], r"data\.size is 500000x500000"),
        (["loss.class_weights=[1, 2]"], "2 values for 3 classes"),
        (["optimizer.momentum=0.9"], r"optimizer\.momentum does nothing without optimizer\.type=sgd or rmsprop"),
        (["optimizer.type=sgd", "optimizer.nesterov=true"], r"nesterov does nothing without optimizer\.momentum"),
        (["optimizer.type=sgd", "optimizer.beta1=0.5"], "beta1 does nothing"),
        (["augment.random_crop=true"], r"without input\.crop"),
        (["schedule.decay_every=50"], r"without schedule\.decay"),
        (["loss.error=absolute"], "regression"),
        (["train.kernels=fused", "train.precision=float64"], "float32"),
    ],
)
def test_a_refused_start_leaves_nothing(colour_photos, tmp_path, overrides, message):
    with pytest.raises(torchcorn.InputError, match=message):
        train(colour_photos, tmp_path / "runs" / "a", *overrides)
    assert not list(tmp_path.iterdir())


def test_the_memory_of_a_users_module_is_counted(colour_photos, tmp_path):
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x.mean((2, 3)))
            return x[:, :, None].repeat(1, 1, 10**11).sin().mean(2) if self.training else x

    with pytest.raises(torchcorn.InputError, match="8 images needs about 9,600"):
        train(colour_photos, tmp_path, module=Greedy(3, 3))


def test_a_run_stored_with_an_idle_key_resumes(colour_photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(resume, "refuse_idle_keys", lambda *_: None)
        train(colour_photos, tmp_path, "optimizer.momentum=0.9", "train.steps=1")
    assert train(colour_photos, tmp_path, "optimizer.momentum=0.9", "train.steps=2")["step"] == 2


@pytest.mark.parametrize("earlier", list(files.earlier_forms("corn")), ids=lambda path: path.parent.name)
def test_a_run_of_an_earlier_bundled_recipe_resumes(colour_photos, tmp_path, monkeypatch, earlier):
    narrow = "model.layers.dense1.units=8"
    torchcorn.train(earlier, colour_photos, tmp_path / "run", [*TINY, narrow, "train.steps=1"])
    (today := tmp_path / "corn.toml").write_text('[model]\nlayers = [{type = "dense", name = "only"}]')
    monkeypatch.setattr(files, "bundled_recipes", lambda: {"corn": today})
    assert train(colour_photos, tmp_path / "run", narrow, "train.steps=2")["step"] == 2
    with pytest.raises(torchcorn.InputError, match="another recipe"):
        train(colour_photos, tmp_path / "run")


@pytest.mark.parametrize(("split", "error"), [("train", BrokenPipeError), ("validation", SystemExit)])
def test_a_listener_that_raises_loses_no_step(colour_photos, colour_run, tmp_path, split, error):
    def listen(row):
        if (row["step"], row["split"]) == (10, split):
            raise error

    with pytest.raises(error):
        train(colour_photos, tmp_path, "train.save_every=100", on_metrics=listen)
    assert open_checkpoint(tmp_path).step == 10
    train(colour_photos, tmp_path)
    assert_same_run(colour_run, tmp_path)


def test_a_transform_that_raises_loses_no_step(colour_photos, tmp_path):
    budget = iter(range(5 * 8 + 8))  # TensorBoard's strip of inputs may take one batch.

    def transform(image):
        if next(budget, None) is None:
            raise ZeroDivisionError
        return image

    with pytest.raises(ZeroDivisionError):
        train(colour_photos, tmp_path, transform=transform)
    assert open_checkpoint(tmp_path).step in (5, 6)


def test_touched_photos_keep_the_checkpoints_records(colour_photos, run, tmp_path):
    photos, before = Path(shutil.copytree(colour_photos, tmp_path / "photos")), contents(run / "packed")
    for photo in photos.rglob("*.png"):
        os.utime(photo, (0, 0))
    (run / "packed" / ("0" * 16)).mkdir()
    for steps in (30, 31):
        train(photos, run, f"train.steps={steps}")
        assert contents(run / "packed") == before and len(list((run / "packed").iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_run_folder_whose_name_is_not_utf8(cli, colour_photos, tmp_path):
    first, second = (tmp_path / os.fsdecode(name) for name in (b"caf\xe9", b"caf\xe8"))
    command = ["train", "corn", "--data", colour_photos, *sets([*TINY, "train.steps=1"]), "--json", "--run"]
    assert b"caf\\udce9" in cli(*command, first).stdout_bytes
    cli(*command, second, "--set", f"train.start_from={first}")
    assert torchcorn.load(second).classes == ["blue", "green", "red"]


def test_a_list_of_record_files_is_one_training_set(colour_photos, tmp_path):
    torchcorn.pack(colour_photos, tmp_path / "records", size=16)
    training, test = (tmp_path / "records" / f"{split}.tfrecords" for split in ("train", "test"))
    for name, data in (("named", training), ("listed", [training])):
        train(data, tmp_path / name, "train.steps=2")
    assert_same_run(tmp_path / "named", tmp_path / "listed")
    with pytest.raises(torchcorn.InputError, match=r"and also test\.tfrecords"):
        train([training, test], tmp_path / "mixed")
    with pytest.raises(torchcorn.InputError, match="one folder of photos"):
        train([colour_photos / "red", colour_photos / "blue"], tmp_path / "photos")
