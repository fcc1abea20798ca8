"""One checkpoint is one .safetensors file, with a checksum over its tensors and metadata."""

from dataclasses import dataclass, field
from pathlib import Path

import crc32c
import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.runs.card import RunInfo

CHECKPOINT_VERSION = 1
_GROUPS = ("weights", "averages", "optimizer", "buffers")


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """`weights` and `averages` are state_dicts. `optimizer` holds torch's slots, as in conv1.weight/exp_avg."""

    step: int
    info: RunInfo
    weights: dict[str, Tensor]
    averages: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)  # Those that a state_dict leaves out.

    def chosen(self, weights: str) -> dict[str, Tensor]:
        """The averages for "ema", where the recipe keeps any; else the weights as trained."""
        if weights not in ("ema", "raw"):
            raise InputError(f"weights is {weights!r}, but should be ema or raw.")
        return self.averages if weights == "ema" and self.averages else self.weights


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group in _GROUPS
        for name, tensor in getattr(checkpoint, group).items()
    }
    metadata = {
        "version": str(CHECKPOINT_VERSION),
        "step": str(checkpoint.step),
        "info": msgspec.json.encode(checkpoint.info).decode(),
    }
    metadata["checksum"] = _checksum(tensors, metadata)
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error}).") from error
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
    groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    return Checkpoint(int(metadata["step"]), msgspec.json.decode(metadata["info"], type=RunInfo), **groups)


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    value = crc32c.crc32c(msgspec.json.encode([sorted(metadata.items()), layout]))
    for name in names:
        value = crc32c.crc32c(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
