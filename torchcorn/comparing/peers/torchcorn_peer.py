"""torchcorn's side of the timed run, in a process of its own so that its peak memory is its own."""

import time
from pathlib import Path
from typing import Any

import torch

from torchcorn.comparing.peers.channel import peak_memory, serve
from torchcorn.data.batches import Batch
from torchcorn.runs.checkpoint import read_checkpoint, write_checkpoint
from torchcorn.training.state import restore_state
from torchcorn.training.step import train_step


class TorchcornPeer:
    def start(self, checkpoint: str, threads: int) -> dict[str, Any]:
        torch.set_num_threads(threads)
        self.state = restore_state(read_checkpoint(Path(checkpoint)))
        # On the network as a whole, so that its layers still take the fast path.
        self.state.network.register_forward_hook(self._keep_outputs)
        return {}

    def step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Images and masks come with their channels last."""
        masks = {name: torch.from_numpy(mask).movedim(-1, 1) for name, mask in batch["masks"].items()}
        weights = None if batch["weights"] is None else torch.from_numpy(batch["weights"])
        pixels, targets = torch.from_numpy(batch["pixels"]).movedim(-1, 1), torch.from_numpy(batch["targets"])
        started = time.perf_counter()
        loss = train_step(self.state, Batch(pixels, targets, len(targets), masks, weights))
        return {"seconds": time.perf_counter() - started, "loss": float(loss), "outputs": self.outputs.numpy()}

    def memory(self) -> dict[str, Any]:
        return {"peak": peak_memory()}

    def save(self, checkpoint: str) -> dict[str, Any]:
        write_checkpoint(Path(checkpoint), self.state.checkpoint())
        return {}

    def _keep_outputs(self, network: object, inputs: object, outputs: torch.Tensor) -> None:
        self.outputs = outputs.detach()


if __name__ == "__main__":
    serve(TorchcornPeer())
