"""The processes that train together under torchrun. One process alone is a team of one."""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from torchcorn.errors import InputError
from torchcorn.model.parts import learning_norms

T = TypeVar("T")

# The others wait while the leader packs. A rank that dies closes its sockets, so that is noticed at once.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    messages: Any = None  # A process group that carries CPU tensors. None is the default group.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. Parts differ by at most one, and nothing is padded."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader only, and give its result, or its refusal, to all."""
        if self.size == 1:
            return work()
        box: list[Any] = [None, None]
        try:
            box[0] = work() if self.leads else None
        except (InputError, OSError) as error:
            box[1] = error
        distributed.broadcast_object_list(box, 0, self.messages, torch.device("cpu"))
        if box[1] is not None:
            raise box[1]
        return box[0]

    def collect(self, item: T) -> list[T]:
        """Every rank's item, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item, self.messages)
        return items

    def anyone(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag))
        distributed.all_reduce(votes, group=self.messages)
        return bool(votes)

    def join(self, network: nn.Module, device: torch.device) -> nn.Module:
        """The network, with a backward pass that averages the gradients over the ranks."""
        if self.size == 1:
            return network
        # Without `find_unused_parameters`, torch regroups the gradients after the first step. The first step of a
        # resumed run would then add them in another order than an unbroken run does there.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Newer torch renames a keyword.
            devices = [device] if device.type == "cuda" else None
            return DistributedDataParallel(network, devices, find_unused_parameters=True, broadcast_buffers=False)

    def combine(self, network: nn.Module, loss: Tensor, share: float) -> Tensor:
        """Sum the loss over the ranks, and average running statistics by share. Other buffers become the leader's."""
        if self.size == 1:
            return loss
        norms = learning_norms(network).values()
        statistics = [buffer.mul_(share) for norm in norms for buffer in (norm.running_mean, norm.running_var)]
        _exchange([loss, *statistics], distributed.all_reduce)
        settled = {buffer for norm in norms for buffer in norm.buffers()}
        others = [buffer for buffer in network.buffers() if buffer not in settled]
        for dtype in dict.fromkeys(buffer.dtype for buffer in others):
            alike = [buffer for buffer in others if buffer.dtype == dtype]
            _exchange(alike, lambda flat: distributed.broadcast(flat.view(torch.uint8), 0))
        return loss


ALONE = Team()


def _exchange(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """In one message."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    collective(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


@contextmanager
def join_team(device: torch.device) -> Iterator[Team]:
    """Join the ranks that torchrun started, or the caller's own process group."""
    if distributed.is_available() and distributed.is_initialized():
        # The caller's group may be NCCL's alone, which carries no CPU tensors.
        messages = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        try:
            yield Team(distributed.get_rank(), distributed.get_world_size(), messages)
        finally:
            distributed.destroy_process_group(messages)
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
    else:
        if device.type == "mps":
            raise InputError("torch.distributed does not run on MPS. Use one process, or --device cpu.")
        # The first optimizer imports this. Imported after the group exists, it keeps the group's threads running
        # past `destroy_process_group`, and they can abort the process as it exits.
        import_module("torch._dynamo")
        store, rank, size = next(distributed.rendezvous("env://", timeout=_PATIENCE))
        store = distributed.PrefixStore(name_of_attempt(store, rank, size), store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        try:
            with warnings.catch_warnings():
                # A filter with one input channel has the same memory under two spellings of its strides.
                warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
                yield Team(rank, size)
        finally:
            distributed.destroy_process_group()


def name_of_attempt(store: distributed.Store, rank: int, size: int) -> str:
    """A new name that all living ranks agree on.

    torchrun keeps one store across restarts, and with it the addresses of the ranks that died. Its count of restarts
    differs between machines. So each rank asks under a name of its own, and an answer to a dead rank does no harm.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", name)
        agreed = store.get(f"answer/{name}").decode()
        store.add(f"answered/{agreed}", 1)
        return agreed
    while store.add(f"answered/{name}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.01)
    return name
