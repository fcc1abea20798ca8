"""The run folder: where things lie, who may write, and which checkpoints stay."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from torchcorn.atomic import PARTIAL_SUFFIX, atomic_path
from torchcorn.errors import InputError
from torchcorn.recipe.files import dump_recipe
from torchcorn.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint, write_checkpoint

logger = logging.getLogger(__name__)

_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint_folder = self.path / "checkpoints"
        self.metrics_file = self.path / "metrics.jsonl"
        self.recipe_file = self.path / "recipe.toml"
        self.packed_folder = self.path / "packed"
        self.tensorboard_folder = self.path / "tensorboard"
        self.origin_file = self.path / "imported-from.txt"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only writer. The operating system lets go when the process dies."""
        if self.metrics_file.exists() and not self.checkpoint_folder.is_dir():
            raise InputError(f"{self.path} holds a metrics.jsonl but no checkpoints folder. Choose another run folder.")
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        places = (self.packed_folder, self.checkpoint_folder, *self.checkpoint_folder.parents)
        made = [place for place in places if not place.exists()]
        self.checkpoint_folder.mkdir(parents=True, exist_ok=True)
        lock_file = self.path / ".lock"
        try:
            held = filelock.FileLock(lock_file).acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"Another process is training in {self.path}. Stop it, or use another folder.") from error
        try:
            with held:
                for leftover in self.checkpoint_folder.glob(f".step-*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
                yield
        except BaseException:
            # A refused start leaves nothing behind, except finished packing, which the next try can use.
            if self.checkpoint_folder in made and not self.metrics_file.exists() and not self.checkpoints():
                for remove in (lock_file.unlink, *(place.rmdir for place in made)):
                    with suppress(OSError):
                        remove()
            raise

    def checkpoints(self) -> dict[int, Path]:
        """Checkpoint files by step, oldest first."""
        matches = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in self.checkpoint_folder.glob("*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        for path in reversed(self.checkpoints().values()):
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint as error:
                logger.warning("%s Falling back to the checkpoint before it.", error)
            except FileNotFoundError:
                if not path.is_symlink():  # A running trainer has just replaced it with newer ones.
                    return self.newest()
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints past `step`, so that retention never counts them as good."""
        for later, path in self.checkpoints().items():
            if later > step:
                path.replace(path.with_suffix(".damaged"))

    def save(self, checkpoint: Checkpoint) -> Path:
        path = self.checkpoint_folder / f"step-{checkpoint.step:08d}.safetensors"
        try:
            write_checkpoint(path, checkpoint)
        except OSError as error:
            raise InputError(
                f"Could not write {path}: {error.strerror}. Earlier checkpoints are intact; "
                "free some space or fix the folder, then run the same command again."
            ) from error
        if not self.recipe_file.exists():
            with atomic_path(self.recipe_file) as partial:
                partial.write_text(dump_recipe(checkpoint.info.recipe), encoding="utf-8")
        for old in list(self.checkpoints().values())[: -checkpoint.info.recipe.train.keep]:
            with suppress(PermissionError):  # Windows refuses while a reader has it open; the next save retries.
                old.unlink()
        return path


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """The newest good checkpoint of a run folder, or one checkpoint file."""
    path = Path(source)
    if path.is_file():
        if path.suffix != ".safetensors":
            raise InputError(f"{path} is not a run folder or a .safetensors checkpoint.{_what_it_is(path)}")
        return read_checkpoint(path)
    if not path.is_dir():
        raise InputError(f"{path} does not exist.")
    checkpoint = run_of(path).newest()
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
    return tensorflow_hint(path)
