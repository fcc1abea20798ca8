"""The source file, with its weights beside it."""

import ast
import hashlib
import re
import runpy
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.exporting.checking import check_export
from torchcorn.exporting.source.helpers import Helpers
from torchcorn.exporting.source.layer_lines import constructor, literal, network_lines
from torchcorn.model.pixels import standardise
from torchcorn.model.predictor import predictor_from
from torchcorn.model.resizing import FitImages
from torchcorn.recipe.layer_rules import Weighted
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint

_WIDTH = 120
_INDENT = " " * 8

_TEMPLATE = '''\
"""An image {task} network. It needs only torch, safetensors and the weights file of the same name.

model = load()
{outputs} = model(images)  # uint8 RGB or grey pixels, shaped (batch, channels, height, width)
"""

{imports}

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
{functional}{constants}

class Model(nn.Module):
    """From pixels to {meaning}."""

    def __init__(self) -> None:
        super().__init__()
{children}

    def forward(self, images: Tensor) -> Tensor:
{forward}


def load(weights: str | Path | None = None) -> Model:
    """The trained network, in evaluation mode. Call `train()` on it to train it further."""
    model = Model()
    model.load_state_dict(load_file(weights or Path(__file__).with_suffix(".safetensors")))
    return model.eval()


{helpers}'''


def export_source(checkpoint: Checkpoint, weights: str, out: Path) -> Path:
    weights_file = out.with_suffix(".safetensors")
    _refuse_to_lose(out, weights_file)
    predictor = predictor_from(checkpoint, weights, kernels="stock").float()
    network = predictor.network
    text = source_text(checkpoint.info, network).encode()
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    content = safetensors.torch.save(tensors, {"source": hashlib.sha256(text).hexdigest()})
    with atomic_path(out) as staged_source, atomic_path(weights_file) as staged_weights:
        staged_source.write_bytes(text)
        staged_weights.write_bytes(content)
        with torch.random.fork_rng(devices=[]):
            written = runpy.run_path(str(staged_source))["load"](staged_weights)
        check_export(written, predictor, out)
    return out


def source_text(info: RunInfo, network: nn.Module) -> str:
    card, helpers = info.card, Helpers({"from pathlib import Path"})
    lines = network_lines(info.plan, network)
    is_regression = card.task == "regression"
    children = [] if is_regression else [f"{_INDENT}self.classes = list(CLASSES)"]
    fit = literal(card.shape), literal(card.resize.fit), literal(card.resize.filter)
    children.append(_wrapped(f"{_INDENT}self.fit_images = FitImages({', '.join(fit)})"))
    for name, form in lines.children.items():
        kind, arguments = constructor(form)
        children.append(_wrapped(f"{_INDENT}self.{name} = {kind}({', '.join(arguments)})"))
        if not kind.startswith("nn."):
            helpers.add(kind, form.func)
    for method in lines.homes:
        helpers.add_needs_of(method)
    if info.recipe.input.standardise:
        helpers.add("standardise", standardise)
    helpers.add("FitImages", FitImages)
    forward = [*_normalisation(info), *lines.statements, *_ending(info, lines.result)]
    constants = [*([] if is_regression else [_classes(card.classes)]), *helpers.constants.values()]
    body = {
        "children": "\n".join(children),
        "forward": "\n".join(_wrapped(_INDENT + line) for line in forward),
        "helpers": "\n\n".join(helpers.definitions.values()),
    }
    return _TEMPLATE.format(
        task=card.task,
        outputs="values" if is_regression else "logits",
        meaning="values in your units" if is_regression else "logits, in the order of `classes`",
        imports="\n".join(sorted(helpers.imports, key=lambda line: (line.startswith("from"), line))),
        functional="from torch.nn import functional\n"
        * any(re.search(r"(?<![\w.])functional\.", text) for text in body.values()),
        constants="".join(f"\n{line}\n" for line in constants),
        **body,
    )


def _normalisation(info: RunInfo) -> list[str]:
    settings, plan = info.recipe.input, info.plan
    pixels, (height, width, channels) = "self.fit_images(images)", plan[0].input
    if settings.crop:
        top, left = (info.card.shape[0] - height) // 2, (info.card.shape[1] - width) // 2
        pixels += f"[:, :, {top}:{top + height}, {left}:{left + width}]"
    weight = next((f"self.{placed.name}.weight" for placed in plan if isinstance(placed.layer, Weighted)), None)
    low, high = settings.range
    scaling = f" / {literal(255 / (high - low))}" * (high - low != 255)
    lines = [f"x = {pixels}.{f'to({weight}.dtype)' if weight else 'float()'}{scaling}{_plus(low)}"]
    return [*lines, f"x = standardise(x, {height * width * channels})"] if settings.standardise else lines


def _ending(info: RunInfo, result: str) -> list[str]:
    card = info.card
    column = "[:, 0]" * (card.task == "regression" and card.value_count == 1)
    units = f" * {literal(info.value_scale)}" * (info.value_scale != 1) + _plus(card.value_mean)
    return [f"x = {result}", f"return x{column}{units}"] if column or units else [f"return {result}"]


def _plus(value: float) -> str:
    return f" {'+' if value > 0 else '-'} {literal(abs(value))}" if value else ""


def _classes(classes: Sequence[str]) -> str:
    if len(line := f"CLASSES = {literal(classes)}") <= _WIDTH:
        return line
    rows = (f"    {literal(name)}," for name in classes)
    return "\n".join(
        ["CLASSES = (", *(row + "  # noqa: E501" * (len(row) > _WIDTH and " " in row[4:]) for row in rows), ")"]
    )


def _wrapped(line: str) -> str:
    """A statement of `Model` that is too long, in brackets. It holds no text with a space, so any space is a break."""
    if len(line) <= _WIDTH:
        return line
    start = re.match(r" *(return |\S+ = )", line)
    assert start
    inside, opening = line[start.end() :], start[0] + "("
    call = ast.parse(inside, mode="eval").body
    if isinstance(call, ast.Call) and re.fullmatch(r"[\w.]+", callee := ast.unparse(call.func)):
        opening, inside = f"{start[0]}{callee}(", inside[len(callee) + 1 : -1]
    deeper = _INDENT + "    "
    rows = textwrap.wrap(
        inside, _WIDTH, initial_indent=deeper, subsequent_indent=deeper, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([opening, *rows, f"{_INDENT})"])


def _refuse_to_lose(source: Path, weights_file: Path) -> None:
    """Source is there to be edited, so only an export that is still as it was written gets replaced."""
    written = None
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(weights_file, "pt") as file:
        written = (file.metadata() or {}).get("source")
    if weights_file.exists() and written is None:
        raise InputError(f"The weights would replace {weights_file}, which is no export's. Choose another name.")
    if source.exists() and (source.is_dir() or hashlib.sha256(source.read_bytes()).hexdigest() != written):
        raise InputError(f"{source} is your own file, or has been edited. Choose another name, or delete it first.")
