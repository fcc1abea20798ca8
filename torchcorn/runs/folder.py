"""The run folder: where things lie, who may write, and which checkpoints stay."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from torchcorn.atomic import PARTIAL_SUFFIX, atomic_path
from torchcorn.errors import InputError
from torchcorn.recipe.files import dump_recipe
from torchcorn.recipe.idle import without_idle_share
from torchcorn.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint, write_checkpoint

logger = logging.getLogger(__name__)

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")
_PACK_NAME = re.compile("[0-9a-f]{16}")


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint_folder = self.path / "checkpoints"
        self.metrics_file = self.path / "metrics.jsonl"
        self.recipe_file = self.path / "recipe.toml"
        self.packed_folder = self.path / "packed"
        self.tensorboard_folder = self.path / "tensorboard"
        self.origin_file = self.path / "imported-from.txt"
        self.fold_start_file = self.path / "folds" / "start.safetensors"

    def fold(self, number: int) -> "Run":
        """Where the model that leaves out this fold is trained. Numbers start at 1."""
        return Run(self.path / "folds" / str(number))

    def folds(self) -> list["Run"]:
        return [Run(path) for path in sorted(_listing(self.path / "folds")) if path.is_dir()]

    def started_with(self, what: str) -> InputError:
        """The refusal of a resume that differs from the start."""
        return InputError(
            f"{self.path} was started with {what}. For a change, use a new run folder; "
            f"--set train.start_from={self.path} carries the weights over."
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only writer. The operating system lets go when the process dies.

        A refused start leaves nothing behind.
        """
        if self.metrics_file.exists() and not self.checkpoint_folder.is_dir():
            raise InputError(f"{self.path} holds a metrics.jsonl but no checkpoints folder. Choose another run folder.")
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        lock_file = self.path / ".lock"
        places = (lock_file, self.packed_folder, self.checkpoint_folder, *self.checkpoint_folder.parents)
        made = [place for place in places if not place.exists()]
        self.checkpoint_folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock_file).acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"Another process is training in {self.path}. Stop it, or use another folder.") from error
        try:
            with held, self._tidying_packs():
                yield
        except BaseException:
            if not (self.metrics_file.exists() or self.checkpoints() or self.fold(1).path.exists()):
                for place in made:
                    with suppress(OSError):
                        place.unlink() if place == lock_file else place.rmdir()
            raise

    def checkpoints(self) -> dict[int, Path]:
        """Checkpoint files by step, oldest first."""
        matches = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in _listing(self.checkpoint_folder))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. One that cannot be read is an error, since it may be whole too."""
        files = self.checkpoints()
        for step in reversed(files):
            try:
                return read_checkpoint(files[step])
            except DamagedCheckpoint as error:
                logger.warning("%s It is passed over.", error)
            except FileNotFoundError:
                if step in self.checkpoints():
                    raise
                return self.newest()  # A running trainer has just replaced it with newer ones.
        return None

    def served(self) -> Checkpoint | None:
        """The run's model: its newest whole checkpoint, or with `train.patience` the best one up to that."""
        newest = self.newest()
        best = newest.course.served_step if newest else None
        if newest is None or best is None or best == newest.step:
            return newest
        try:
            return read_checkpoint(self._checkpoint_file(best))
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if (later := self.newest()) and later.step > newest.step:
                return self.served()  # A running trainer has found a better one.
            raise InputError(
                f"The best checkpoint of {self.path}, of step {best:,}, is damaged or missing. To use the newest "
                f"instead, name its file: {self._checkpoint_file(newest.step)}"
            ) from error

    def rewind(self, step: int) -> None:
        """Once training from `step` is certain: clear what killed saves left, and set the damaged files aside.

        Those are the checkpoints past `step`, which retention must not count as good.
        """
        self.checkpoint_folder.mkdir(parents=True, exist_ok=True)
        for leftover in self.checkpoint_folder.glob(f".step-*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        damaged = [path for later, path in self.checkpoints().items() if later > step]
        if damaged and step == 0:
            logger.warning("No checkpoint in %s is whole, so the run starts again from step 0.", self.path)
            if self.metrics_file.exists():
                self.metrics_file.replace(self.metrics_file.with_suffix(".damaged"))
        for path in damaged:
            path.replace(path.with_suffix(".damaged"))

    def save(self, checkpoint: Checkpoint) -> Path:
        path = self._checkpoint_file(checkpoint.step)
        try:
            write_checkpoint(path, checkpoint)
        except OSError as error:
            raise InputError(
                f"Could not write {path}: {error.strerror}. Earlier checkpoints are intact; "
                "free some space or fix the folder, then run the same command again."
            ) from error
        if not self.recipe_file.exists():
            text = dump_recipe(without_idle_share(checkpoint.info.recipe))
            with atomic_path(self.recipe_file) as partial:
                partial.write_text(text, encoding="utf-8", errors="replace")
        for step, old in list(self.checkpoints().items())[: -checkpoint.info.recipe.train.keep]:
            if step != checkpoint.course.best_step:
                with suppress(PermissionError):  # Windows refuses while a reader has it open; the next save retries.
                    old.unlink()
        return path

    def _checkpoint_file(self, step: int) -> Path:
        return self.checkpoint_folder / f"step-{step:08d}.safetensors"

    @contextmanager
    def _tidying_packs(self) -> Iterator[None]:
        """A refusal drops the packs that it made, and a finished run the stale ones. A checkpoint's own pack stays."""
        before = self._packs()
        try:
            yield
        except (InputError, OSError, MemoryError):
            self._drop_unless_used(self._packs() - before)
            raise
        if len(packs := self._packs()) > 1:
            self._drop_unless_used(packs)

    def _packs(self) -> set[Path]:
        return {path for path in _listing(self.packed_folder) if _PACK_NAME.fullmatch(path.name)}

    def _drop_unless_used(self, packs: set[Path]) -> None:
        with suppress(InputError, OSError, MemoryError):  # Where a checkpoint cannot say, all stay.
            for path in [*self.checkpoints().values(), *self.fold(1).checkpoints().values()]:
                if packs and (data := read_checkpoint(path).info.data):
                    packs = {pack for pack in packs if pack.name != data.packed}
            for pack in packs:
                shutil.rmtree(pack)


def _listing(folder: Path) -> list[Path]:
    """Not `glob`, which takes a folder that may not be read for an empty one."""
    return list(folder.iterdir()) if folder.is_dir() else []


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """The model of a run folder, or one checkpoint file."""
    path = Path(source)
    if path.is_file():
        if path.suffix != ".safetensors":
            raise InputError(f"{path} is not a run folder or a .safetensors checkpoint.{_what_it_is(path)}")
        return read_checkpoint(path)
    if not path.is_dir():
        raise InputError(f"{path} does not exist.")
    checkpoint = run_of(path).served()
    if checkpoint is None:
        raise InputError(f"{path} holds no usable checkpoint.{_what_it_is(path)}")
    return checkpoint


def run_of(source: str | os.PathLike[str]) -> Run:
    """The run that a folder, its checkpoints folder or a checkpoint file belongs to."""
    folder = Path(source).parent if Path(source).is_file() else Path(source)
    is_inner = folder.name == "checkpoints" and not (folder / "checkpoints").is_dir()
    return Run(folder.parent if is_inner else folder)


def tensorflow_hint(path: Path) -> str:
    """A sentence to add to an error, where `path` is part of a TensorFlow checkpoint."""
    is_part = path.suffix in (".index", ".meta") or ".data-" in path.name or any(path.glob("*.index"))
    return " It looks like a TensorFlow checkpoint: make a run of it with `torchcorn import-tf`." if is_part else ""


def _what_it_is(path: Path) -> str:
    if path.suffix in (".pt", ".pt2", ".onnx"):
        return " It is an export, which `predict` and `evaluate` take; give the run that it came from."
    if Run(path).fold(1).path.is_dir():
        return " Its cross-validation has not ended; the same `train` command goes on with it."
    return tensorflow_hint(path)
