"""A run's network as an nn.Module: the recipe's layers, or the user's own module in their place.

A run of a user's module stores a recipe with no layers, and nothing that names the code. So opening it runs nothing,
and asks for the module again.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from torchcorn.data.randomness import borrowed_generators
from torchcorn.errors import InputError, is_out_of_memory, some_of
from torchcorn.model.network import Network
from torchcorn.recipe.shapes import network_input
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint

Factory = Callable[[int, tuple[int, ...]], nn.Module]
ModuleSource = nn.Module | Factory | str  # The text is package.file:factory.


def make_network(info: RunInfo, module: ModuleSource | None = None, fresh: bool = True) -> nn.Module:
    """A network that the caller may change: the user's own instance is copied. It takes normalised float NCHW.

    Initial values depend on the recipe's seed alone. With `fresh=False` they may be unset, for a state_dict to fill.
    """
    recipe, card = info.recipe, info.card
    if module is None and not recipe.model.layers:
        raise InputError(
            "This run needs your own module again, as a run stores no code: "
            "--module package.file:factory, or module= in Python."
        )
    with borrowed_generators() as reseed:
        reseed(recipe.train.seed)
        if module is None:
            return Network(recipe, card.shape, card.outputs, fresh=fresh)
        network = _instance(module, card.outputs, network_input(recipe, card.shape))
        network.to("cpu", getattr(torch, recipe.train.weight_type))
        _try_out(network, info)  # Which also gives lazy layers their weights.
    if others := [name for name, value in network.state_dict().items() if not isinstance(value, Tensor)]:
        raise InputError(f"A checkpoint holds only tensors, and the module's state_dict also has {some_of(others)}.")
    return network


def restored_network(checkpoint: Checkpoint, weights: str, module: ModuleSource | None) -> nn.Module:
    """The network with a checkpoint's weights and buffers, in their precision."""
    network = make_network(checkpoint.info, module, fresh=False)
    network.to(getattr(torch, checkpoint.info.recipe.train.weight_type))
    if module is not None:
        _check_fit(network, checkpoint.weights)
    network.load_state_dict(checkpoint.chosen(weights))
    for name, own in unsaved_buffers(network).items():
        if name in checkpoint.buffers and checkpoint.buffers[name].shape == own.shape:
            own.copy_(checkpoint.buffers[name])
    return network


def trained_network(checkpoint: Checkpoint, weights: str = "ema", module: ModuleSource | None = None) -> nn.Module:
    """Frozen, and in evaluation mode."""
    return restored_network(checkpoint, weights, module).eval().requires_grad_(False)


def _check_fit(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = network.state_dict()
    resized = [
        f"{name} ({_spell(own[name])} here, {_spell(weights[name])} in the run)"
        for name in own
        if name in weights and own[name].shape != weights[name].shape
    ]
    problems = {
        "it lacks": [name for name in weights if name not in own],
        "the run has no": [name for name in own if name not in weights],
        "the shapes differ at": resized,
    }
    if said := [f"{problem} {some_of(names, 4)}" for problem, names in problems.items() if names]:
        raise InputError(
            f"The module does not fit the run's weights: {'; '.join(said)}. Give the module that was trained."
        )


def _try_out(network: nn.Module, info: RunInfo) -> None:
    """Run the network in evaluation mode on two blank images, laid out as batches are."""
    images = blank_images(info).contiguous(memory_format=torch.channels_last)
    try:
        with evaluating(network), torch.no_grad():
            try:
                outputs = network(images)
            except RuntimeError:  # `view` refuses that layout, which is otherwise the faster one.
                network.register_forward_pre_hook(_in_plain_layout)
                outputs = network(images)
    except Exception as error:  # The user's code may raise anything.
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The module fails on float images of {_spell(images)} (batch, channels, height, width): "
            f"{type(error).__name__}: {error}"
        ) from error
    require_shape(outputs, len(images), info)
    if outputs.shape[1] > 1 and outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-6:
        raise InputError("The module gives probabilities, and should give logits. Leave out its final softmax.")


def _in_plain_layout(_network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].clone(memory_format=torch.contiguous_format)  # An export would drop a mere `contiguous`.


def require_shape(outputs: object, count: int, info: RunInfo) -> None:
    if isinstance(outputs, Tensor) and outputs.shape == (count, info.card.outputs):
        return
    given = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
    meaning = "a logit for each class" if info.card.task == "classification" else "a column for each value"
    raise InputError(
        f"For {count} images the module gives {given}, but the data needs one tensor of shape "
        f"{(count, info.card.outputs)}: {meaning}."
    )


def blank_images(info: RunInfo, count: int = 2, device: torch.device | str = "cpu") -> Tensor:
    """Zeros of the shape and type that the network takes."""
    height, width, channels = network_input(info.recipe, info.card.shape)
    dtype = getattr(torch, info.recipe.train.weight_type)
    return torch.zeros(count, channels, height, width, dtype=dtype, device=device)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each part is back in its own mode."""
    modes = [(part, part.training) for part in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def unsaved_buffers(network: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict` leaves out."""
    saved = network.state_dict()
    return {name: buffer for name, buffer in network.named_buffers() if name not in saved}


def copy_of(network: nn.Module) -> nn.Module:
    if any(isinstance(part, torch.jit.ScriptModule) and list(part.parameters()) for part in network.modules()):
        raise InputError("The module's weights are in TorchScript. Give the Python module that it was made from.")
    # `deepcopy` refuses computed tensors, such as the weight that `torch.nn.utils.weight_norm` keeps.
    attributes = (value for part in network.modules() for value in vars(part).values())
    computed = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    try:
        return copy.deepcopy(network, computed)
    except TypeError as error:
        raise InputError(f"The module must allow copy.deepcopy, which fails: {error}.") from error


def _instance(module: ModuleSource, outputs: int, shape: tuple[int, ...]) -> nn.Module:
    source = _imported(module) if isinstance(module, str) else module
    if isinstance(source, nn.Module):
        return copy_of(source)
    call = f"{module if isinstance(module, str) else getattr(source, '__name__', 'module')}({outputs}, {shape})"
    try:
        network = source(outputs, shape)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"{call} fails: {type(error).__name__}: {error}. It should build an nn.Module from the number of "
            "outputs and the images' (height, width, channels)."
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{call} gives a {type(network).__name__}, and should give an nn.Module.")
    return copy_of(network)  # A factory may return the same instance every time.


def _imported(name: str) -> nn.Module | Factory:
    path, colon, _ = name.partition(":")
    if not colon or path.endswith(".py") or "/" in name or "\\" in name:
        raise InputError(f"--module is {name}, but should be package.file:factory, as nets:make is for ./nets.py.")
    # As for `python -m`, though last, so that a file here hides no installed package.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise InputError(f"Could not import {name}: {type(error).__name__}: {error}") from error


def _spell(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "one number"
