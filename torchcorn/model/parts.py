"""What a trainer needs to know of any module's parts: their order, which of them learn, and which are the head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.data.randomness import borrowed_generators
from torchcorn.errors import InputError, some_of
from torchcorn.model.forms.backbone import TimmBackbone
from torchcorn.model.user_module import evaluating


@dataclass(frozen=True)
class Call:
    name: str
    part: nn.Module
    sources: tuple[str, ...]  # The calls that gave its inputs, where no operation came between.
    shape: tuple[int, ...]  # Of its output, without the batch.


def traced_calls(network: nn.Module, images: Tensor) -> list[Call]:
    """The calls of the innermost parts, and of any with parameters of its own, as the network evaluates `images`."""
    calls: list[Call] = []
    givers = {images: "images"}

    def note(name: str, part: nn.Module, arguments: tuple[Any, ...], output: object) -> None:
        inputs = (item for group in arguments for item in (group if isinstance(group, list) else [group]))
        sources = tuple(givers[item] for item in inputs if isinstance(item, Tensor) and item in givers)
        calls.append(Call(name, part, sources, tuple(output.shape[1:]) if isinstance(output, Tensor) else ()))
        if isinstance(output, Tensor):
            givers[output] = name

    with ExitStack() as hooks, evaluating(network), torch.no_grad(), borrowed_generators(images.device):
        for name, part in network.named_modules():
            is_innermost = not list(part.children()) or list(part.parameters(recurse=False))
            if is_innermost and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(partial(note, name)))
        network(images)
    return calls


def start_training(network: nn.Module, frozen: Sequence[str]) -> None:
    """Freeze the parts that match `frozen`, and enter training mode. A frozen batch norm keeps its statistics."""
    parameters = dict(network.named_parameters(remove_duplicate=False))
    for pattern in frozen:
        matches = [name for name in parameters if any(fnmatchcase(part, pattern) for part in _enclosing(name))]
        if not matches:
            parts = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
            raise InputError(f"model.freeze: no layer with weights is named {pattern}. They are {some_of(parts, 20)}.")
        for name in matches:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("The network has no weight to train: each is in model.freeze, or has requires_grad=False.")
    # A part in evaluation mode, within a module that is training, was put there on purpose.
    held = [part for part in network.modules() if network.training and not part.training]
    network.train()
    for name, norm in learning_norms(network).items():
        own = [parameter.requires_grad for parameter in norm.parameters()]
        if not any(own) if own else any(fnmatchcase(part, pattern) for part in _enclosing(name) for pattern in frozen):
            held.append(norm)
    for part in held:
        part.training = False


def learning_norms(network: nn.Module) -> dict[str, Any]:
    """The parts that update running statistics at each step."""
    return {
        name: part
        for name, part in network.named_modules()
        if part.training and hasattr(part, "momentum") and getattr(part, "running_mean", None) is not None
    }


def head_keys(network: nn.Module, images: Tensor, wider: Callable[[], nn.Module]) -> set[str]:
    """The state_dict's keys that belong to the outputs. `wider` builds the network with one output more."""
    weights = network.state_dict()
    heads: set[str] = set()
    with suppress(InputError):  # Its outputs are fixed.
        others = wider().state_dict()
        heads = {_owner(key) for key in weights if key not in others or others[key].shape != weights[key].shape}
    if not heads:
        owners = [_owner(key) for key, weight in network.named_parameters() if weight.dim() > 1]
        order = [call.name for call in traced_calls(network, images)]
        last = max((index for index, name in enumerate(order) if name in owners), default=None)
        heads = set(owners[-1:] if last is None else order[last:])
    return {key for key in weights if _owner(key) in heads}


class MaskedDropout:
    """Lets a step say which units each of a recipe's dropouts keeps. A backbone's own draw for themselves."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        foreign = {name for name, part in network.named_children() if isinstance(part, TimmBackbone)}
        self._layers = {
            name: part
            for name, part in network.named_modules()
            if isinstance(part, nn.Dropout) and name.split(".")[0] not in foreign
        }
        self._masks: Mapping[str, Tensor] = {}
        calls = traced_calls(network, images) if self._layers else []
        # By name, in order: the shape of one image's mask, channels first, and the share that is kept.
        self.wanted = {
            call.name: (call.shape, 1 - self._layers[call.name].p) for call in calls if call.name in self._layers
        }
        for name in self.wanted:
            self._layers[name].register_forward_hook(partial(self._apply, name))

    def give(self, masks: Mapping[str, Tensor]) -> None:
        """A layer with a mask passes its input on, for the hook to mask. Any other draws from torch's generator."""
        self._masks = masks
        for name, layer in self._layers.items():
            layer.training = name not in masks

    def _apply(self, name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
        return output / self.wanted[name][1] * self._masks[name] if name in self._masks else None


def _enclosing(name: str) -> list[str]:
    """a, a.b and a.b.c for a.b.c."""
    return list(accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}"))


def _owner(key: str) -> str:
    return key.rpartition(".")[0]
