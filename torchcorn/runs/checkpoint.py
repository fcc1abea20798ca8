"""One checkpoint is one .safetensors file, with a checksum over its tensors and metadata."""

from dataclasses import dataclass, field
from pathlib import Path

import crc32c
import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.runs.card import RunInfo, info_from_parts, info_to_parts
from torchcorn.runs.course import Course

CHECKPOINT_VERSION = 2
_GROUPS = ("weights", "averages", "optimizer", "buffers")


class DamagedCheckpoint(InputError):
    """The file was read, and its bytes are bad. A failure to read it is never this."""


@dataclass(frozen=True)
class Checkpoint:
    """`weights` and `averages` are state_dicts. `optimizer` holds torch's slots, as in conv1.weight/exp_avg."""

    step: int
    info: RunInfo
    weights: dict[str, Tensor]
    averages: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)  # Those that a state_dict leaves out.
    course: Course = field(default_factory=Course)

    @property
    def is_last(self) -> bool:
        return self.course.ends_at(self.step, self.info.recipe)

    def chosen(self, weights: str) -> dict[str, Tensor]:
        """The averages for "ema", where the recipe keeps any; else the weights as trained."""
        if weights not in ("ema", "raw"):
            raise InputError(f"weights is {weights!r}, but should be ema or raw.")
        return self.averages if weights == "ema" and self.averages else self.weights


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors, storages = {}, set()
    for group in _GROUPS:
        for name, tensor in getattr(checkpoint, group).items():
            plain = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory, as tied weights do.
            tensors[f"{group}/{name}"] = plain.clone() if plain.untyped_storage() in storages else plain
            storages.add(plain.untyped_storage())
    info, bulk = info_to_parts(checkpoint.info)
    tensors["info"] = torch.frombuffer(bytearray(bulk), dtype=torch.uint8)  # The header's size is limited.
    metadata = {
        "version": str(CHECKPOINT_VERSION),
        "step": str(checkpoint.step),
        "info": info,
        "course": msgspec.json.encode(checkpoint.course).decode(),
    }
    metadata["checksum"] = _checksum(tensors, metadata)
    _require_memory(2 * sum(tensor.nbytes for tensor in tensors.values()))
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, metadata = _parsed(path.read_bytes(), path)
    if not metadata.keys() & {"checksum", "info"}:
        raise DamagedCheckpoint(f"{path} is damaged, or is not a torchcorn checkpoint.")
    # Every format version keeps this checksum, so that damage to the version number still reads as damage.
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise DamagedCheckpoint(f"{path} is damaged (checksum mismatch).")
    if int(metadata["version"]) > CHECKPOINT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {metadata['version']}, and this torchcorn reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade torchcorn."
        )
    try:
        info = info_from_parts(metadata["info"], tensors.pop("info").numpy().tobytes() if "info" in tensors else b"")
        course = msgspec.json.decode(metadata.get("course", "{}"), type=Course)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is whole, but holds what this torchcorn does not know ({error}). Upgrade.") from error
    groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
    for key in sorted(tensors):
        group, _, name = key.partition("/")
        groups[group][name] = tensors[key]
    return Checkpoint(int(metadata["step"]), info, **groups, course=course)


def _parsed(content: bytes, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """From bytes that are read already, so that an error of the parser can only be about them."""
    _require_memory(len(content))
    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError) as error:  # The key is a type that torch lacks.
        raise DamagedCheckpoint(f"{path} is damaged ({error}).") from error
    header = msgspec.json.decode(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def _require_memory(size: int) -> None:
    """Raise MemoryError now, as safetensors panics or hangs where it cannot allocate. No page is touched."""
    np.empty(size + 2**24, np.uint8)


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    value = crc32c.crc32c(msgspec.json.encode([sorted(metadata.items()), layout]))
    for name in names:
        if tensors[name].numel():
            value = crc32c.crc32c(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
