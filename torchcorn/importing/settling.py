"""How a graph was fed and what its outputs are called: from the options, the graph and the data, or else a question."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchcorn.data.samples import batch_size_for
from torchcorn.errors import InputError, some_of
from torchcorn.importing.carrying import network_with
from torchcorn.importing.evidence import Finding, Outputs, evidence_table, unclear_classes, weigh
from torchcorn.importing.lowering.inlets import PLACEHOLDERS, Inlet
from torchcorn.importing.preparation import IMAGENET, USUAL_RANGES, Image, Preparation
from torchcorn.importing.recovery import Head, recover_recipe
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.graph_training import FoundTraining
from torchcorn.importing.trial_data import TrialData
from torchcorn.kernels.accelerate import accelerate
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.photos import Resize

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answers:
    preparation: Preparation
    classes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    gaps: tuple[str, ...] = ()


def settle_feeding(
    network: FoundNetwork, head: Head, given: dict[str, Any], classes: tuple[str, ...], data: TrialData | None
) -> Answers:
    """`given` holds the fields of a Preparation that the user has stated."""
    inlet, size = network.inlet, data.shape[:2] if data and data.shape else None
    choices = _choices(inlet.image, size, data is not None and data.shape is None, inlet.is_bytes)
    _refuse_impossible(given, inlet, choices["fit"])
    for name, value in given.items():
        choices[name] += [value] * (value not in choices[name])
    base, findings, gaps = Preparation((0, 255), size=size), tuple[Finding, ...](), list[str]()
    targets, problem = _targets(data, head, classes) if data else (None, "")
    if data and targets is not None:
        logger.info("Trying ways to feed the model on the data.")
        outputs = _outputs(network, head, data)
        settled = weigh(outputs, targets, choices, given, base, head.is_regression, math.prod(inlet.image[:2]) > 100**2)
        findings = settled.findings
        if settled.preparation:
            if settled.order is not None:
                classes = _class_names(data, classes, *settled.order)
            return Answers(settled.preparation, classes, findings, settled.gaps)
        problem = f"On these {len(targets):,} images, no way of feeding the model does clearly better than chance."
    if "pixels" not in given and not inlet.is_bytes:
        raise InputError(
            f"The graph does not say what range of pixels reached {inlet.wire.node}. Give the values of black and "
            "white, as in --pixel-range 0 1 for x / 255, --pixel-range -0.5 0.5 for x / 255 - 0.5, or "
            f"--pixel-range 0 255{'.' if data else '; or let labelled images decide, with --data.'} {problem}".strip()
            + evidence_table(findings)
        )
    if data:
        gaps.append(f"whether the data bears these options out. {problem}".rstrip("."))
    if inlet.is_bytes and given.get("pixels", (0, 255)) != (0, 255):
        gaps.append(f"whether the given pixel range is right: {inlet.wire.node} gives bytes, from 0 to 255")
    return Answers(replace(base, **given), classes, findings, tuple(gaps))


def _refuse_impossible(given: dict[str, Any], inlet: Inlet, fits: list[str]) -> None:
    fed, fit = given.get("pixels", (0, 255)), given.get("fit")
    if inlet.image[2] != 3 and (given.get("channel_order") == "bgr" or isinstance(fed, str)):
        option = "--normalise" if isinstance(fed, str) else "--channel-order bgr"
        raise InputError(f"{option} is for three channels, and the graph takes {inlet.image[2]}.")
    if fit in ("border", "centre") and fit not in fits:
        than = "smaller" if fit == "border" else "larger"
        raise InputError(f"--fit {fit} needs --data whose images are all of one size, {than} than the graph's.")
    if inlet.is_bytes and inlet.wire.node.op in PLACEHOLDERS and fed not in ((0, 255), (255, 0)):
        option = Preparation(fed).option("pixels")
        raise InputError(f"{inlet.wire.node} takes bytes, from 0 to 255, so leave out {option}.")


def _choices(wanted: Image, size: Sequence[int] | None, is_mixed: bool, is_bytes: bool) -> dict[str, list[Any]]:
    is_colour = wanted[2] == 3
    pixels = [(0, 255)] if is_bytes else [*USUAL_RANGES, *(IMAGENET if is_colour else [(1, 0)])]
    has_other_aspect = is_mixed or (size is not None and size[0] * wanted[1] != size[1] * wanted[0])
    fits = ["stretch", *(["crop", "pad"] if has_other_aspect else [])]
    if size and tuple(size) != wanted[:2]:
        shares = [ours / theirs for theirs, ours in zip(wanted[:2], size, strict=True)]
        fits += ["border"] if all(0.5 <= share <= 1 for share in shares) else []
        fits += ["centre"] if all(1 <= share <= 2 for share in shares) else []
    return {"pixels": pixels, "channel_order": ["rgb", "bgr"] if is_colour else ["rgb"], "fit": fits}


def _targets(data: TrialData, head: Head, classes: tuple[str, ...]) -> tuple[np.ndarray | None, str]:
    """The data's labels as values or as class numbers; or why they can show nothing."""
    (width,), labels = head.end.shape, data.labels
    if labels is None:
        return None, f"The data has no labels: {data.problem}"
    if head.is_regression:
        values = [class_value(name) for name in data.classes or ()]
        if width > 1 or None in values:
            return None, "The data's labels are not the values that the model gives."
        return (np.array(values)[labels] if data.classes else labels).astype(np.float64), ""
    if classes and data.classes and set(data.classes) & set(classes):
        if unknown := [data.classes[label] for label in np.unique(labels) if data.classes[label] not in classes]:
            raise InputError(f"The data has classes that --classes does not name: {some_of(unknown)}.")
        return np.array([classes.index(name) if name in classes else 0 for name in data.classes])[labels], ""
    if labels.dtype.kind == "f" or labels.min() < 0 or labels.max() >= width:
        span = f"from {labels.min():g} to {labels.max():g}"
        return None, f"The data's labels, {span}, are not the model's {width} classes."
    return labels, ""


def _outputs(network: FoundNetwork, head: Head, data: TrialData) -> Outputs:
    def outputs(preparation: Preparation, positions: np.ndarray) -> np.ndarray:
        found = recover_recipe(network, head, FoundTraining(), preparation)
        pixels = data.pixels(Resize(*found.shape, fit=preparation.resizing))[positions]
        module = accelerate(network_with(found.recipe, found.shape, found.outputs, found.weights, pixels))
        with torch.inference_mode():
            return torch.cat([module(part) for part in pixels.split(batch_size_for(pixels.shape[2:]))]).numpy()

    return outputs


def _class_names(
    data: TrialData, given: tuple[str, ...], order: np.ndarray, labels: np.ndarray, guesses: np.ndarray
) -> tuple[str, ...]:
    """`order` has the model's output for each label."""
    is_moved = (order != np.arange(len(order)))[np.unique(labels)].any()
    fit = f"{np.mean(guesses == order[labels]):.0%} right, against {np.mean(guesses == labels):.0%}"
    if given and is_moved:
        better = ",".join(given[label] for label in np.argsort(order))
        raise InputError(f"The data contradicts --classes: the model's outputs fit far better as {better} ({fit}).")
    if given or (not is_moved and len(data.classes or ()) != len(order)):
        return given
    if data.classes is None or len(data.classes) != len(order):
        raise InputError(
            f"The model's outputs are in another order than the data's labels: label 0, 1, ... is output "
            f"{some_of(order.tolist(), 30)} ({fit}). Give data that names all {len(order)} classes, as photos in "
            'folders or --set "data.classes=[...]" do, and the model\'s are named from it.'
        )
    names = tuple(data.classes[label] for label in np.argsort(order))
    if unclear := unclear_classes(guesses, labels, order):
        raise InputError(
            f"The data does not settle which output is which of {some_of([data.classes[label] for label in unclear])}. "
            f"The likeliest order is --classes {','.join(names)}. Give that or the true one, or more images."
        )
    return names
