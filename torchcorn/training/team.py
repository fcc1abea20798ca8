"""The processes that train together under torchrun. One process alone is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from torchcorn.errors import InputError

T = TypeVar("T")

# The others wait while the leader packs. A rank that dies closes its sockets, so that is noticed at once.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. Parts differ by at most one, and nothing is padded."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader only, and give its result to all."""
        box: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def collect(self, item: T) -> list[T]:
        """Every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item)
        return items

    def anyone(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag))
        distributed.all_reduce(votes)
        return bool(votes)

    def combine(self, network: nn.Module, loss: Tensor, share: float) -> Tensor:
        """Sum the gradients and the loss over ranks, and average batch-norm statistics by share, in one message."""
        if self.size == 1:
            return loss
        statistics = [buffer.mul_(share) for name, buffer in network.named_buffers() if ".running_" in name]
        gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        tensors = [loss, *gradients, *statistics]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
        return loss


ALONE = Team()


@contextmanager
def join_team(device: torch.device) -> Iterator[Team]:
    """Join the ranks that torchrun started, or the caller's own process group."""
    if distributed.is_available() and distributed.is_initialized():
        yield Team(distributed.get_rank(), distributed.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
    else:
        if device.type == "mps":
            raise InputError("torch.distributed does not run on MPS. Use one process, or --device cpu.")
        # The first optimizer imports this. Imported after the group exists, it keeps the group's threads running
        # past `destroy_process_group`, and they can abort the process as it exits.
        import_module("torch._dynamo")
        store, rank, size = next(distributed.rendezvous("env://", timeout=_PATIENCE))
        # torchrun keeps one store across restarts, and with it the addresses of the ranks that died.
        store = distributed.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        try:
            yield Team(rank, size)
        finally:
            distributed.destroy_process_group()
