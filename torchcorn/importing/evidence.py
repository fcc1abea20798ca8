"""What labelled images show of how a model was fed, and of the order of its classes."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from torchcorn.data.samples import evenly_spaced
from torchcorn.errors import InputError, some_of
from torchcorn.evaluation.class_order import better_order
from torchcorn.importing.preparation import Preparation

# Images in each round: for each range and channel order, for the best and its neighbours, and for those still in doubt.
_ROUNDS = (100, 400, 2000, 10_000)
_FEWER_ROUNDS = (32, 128, 400, 1000)  # For large images.
_SURE = 3.0  # Standard errors.
_WORST_LOSS = 5.0  # One confident mistake must not outweigh the rest.
_DOUBT = 1e-3  # The share of labels taken to be wrong. It tells against logits in the thousands, even if all are right.
# Twice the range makes many networks twice as sure of the same answers, and a trained one may be too sure or too
# little. So each is scored at its best within these factors, and mere sureness is no evidence.
_SHARPNESS = 2.0 ** np.arange(-2, 3.1, 0.5)
_MOST_SHOWN = 12
_ASPECTS = {"pixels": "the pixel range", "channel_order": "RGB or BGR", "fit": "how images were brought to size"}

Outputs = Callable[[Preparation, np.ndarray], np.ndarray]  # For the images at these positions.


@dataclass(frozen=True)
class Finding:
    """How the model did on the data, fed in one way."""

    options: str
    images: int
    accuracy: float | None  # None for values.
    loss: float  # Cross-entropy, as `_losses` bounds it; or the mean absolute error.
    verdict: str  # "chosen", "possible" or "ruled out".


@dataclass(frozen=True)
class Settled:
    preparation: Preparation | None  # None where the data shows nothing.
    # For classes: the model's output for each label, and the labels and answers that show it.
    order: tuple[np.ndarray, np.ndarray, np.ndarray] | None
    findings: tuple[Finding, ...] = ()
    gaps: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Result:
    outputs: np.ndarray
    targets: np.ndarray
    losses: np.ndarray
    hits: np.ndarray | None
    order: np.ndarray | None

    def rules_out(self, other: "_Result") -> bool:
        """By more right answers, or by far less loss."""
        gain = 0.0 if self.hits is None or other.hits is None else _in_errors(self.hits * 1.0 - other.hits)
        ratio = 1.3 if self.hits is None else 2
        is_far = other.losses.mean() > ratio * self.losses.mean() + 0.005 * (self.hits is not None)
        return gain > _SURE or (gain > -_SURE and is_far and _in_errors(other.losses - self.losses) > _SURE)

    def is_like(self, other: "_Result") -> bool:
        return bool(np.abs(self.outputs - other.outputs).max() <= 1e-3 * np.abs(self.outputs).max())


def weigh(
    outputs: Outputs,
    targets: np.ndarray,
    choices: Mapping[str, Sequence[Any]],
    given: dict[str, Any],
    base: Preparation,
    is_regression: bool,
    is_large: bool,
) -> Settled:
    """`choices` lists what each aspect may be, the usual first. `given` holds those that the user has stated."""
    rounds = _FEWER_ROUNDS if is_large else _ROUNDS

    def tried(preparations: Iterable[Preparation], count: int) -> dict[Preparation, _Result]:
        positions = evenly_spaced(len(targets), count)
        return {each: _scored(outputs(each, positions), targets[positions], is_regression) for each in preparations}

    combinations = [replace(base, **dict(zip(choices, each, strict=True))) for each in product(*choices.values())]
    # The fit matters least, so it waits until the pixels are about right.
    best = _best(tried([each for each in combinations if each.fit == given.get("fit", "stretch")], rounds[0]))
    results: dict[Preparation, _Result] = {}
    for _ in choices:  # The best and its neighbours, until no neighbour is better.
        near = [replace(best, **{name: each}) for name in choices for each in choices[name]]
        untried = [each for each in dict.fromkeys([*near, replace(best, **given)]) if each not in results]
        results |= tried(untried, rounds[1])
        best = _best(results)
    if not _is_informative(results[best]):
        return Settled(None, None, _findings(results, None, results, choices))
    standing = {each: result for each, result in results.items() if not results[best].rules_out(result)}
    for count in (count for before, count in pairwise(rounds[1:]) if len(targets) > before):
        if not all(result.is_like(results[best]) for result in standing.values()):
            results |= (standing := tried(standing, count))
            best = _best(standing)
            standing = {each: result for each, result in standing.items() if not results[best].rules_out(result)}
    table = evidence_table(_findings(results, None, standing, choices))
    allowed = {each: result for each, result in standing.items() if each == replace(each, **given)}
    if not allowed:
        wrong = [name for name in given if given[name] != getattr(best, name)]
        ways = (replace(best, **given), best, *standing)
        theirs, *better = dict.fromkeys(" ".join(each.option(name) for name in wrong) for each in ways)
        raise InputError(f"The data contradicts {theirs}: the model does far better with {' or '.join(better)}.{table}")
    usual = {each: result for each, result in allowed.items() if not isinstance(each.pixels, str)}
    leader = allowed[_best(usual or allowed)]
    chosen = next(each for each in combinations if each in allowed and allowed[each].is_like(leader))
    gaps = list(_doubts(chosen, [each for each in allowed if not allowed[each].is_like(leader)], choices, table))
    found = results[chosen]
    order = None if found.order is None else (found.order, found.targets, found.outputs.argmax(1))
    return Settled(chosen, order, _findings(results, chosen, standing, choices), tuple(gaps))


def _best(results: dict[Preparation, _Result]) -> Preparation:
    standing = [each for each in results if not any(other.rules_out(results[each]) for other in results.values())]
    return min(standing or results, key=lambda each: results[each].losses.mean())


def _doubts(
    chosen: Preparation, rivals: list[Preparation], choices: Mapping[str, Sequence[Any]], table: str
) -> Iterator[str]:
    """A doubt is only listed where the usual leads: RGB, plain resizing, or one range against ImageNet's means."""
    for name in choices:
        first, *others = dict.fromkeys(each.option(name) for each in (chosen, *rivals))
        is_usual = getattr(chosen, name) == choices[name][0]
        if name == "pixels":
            is_usual = not isinstance(chosen.pixels, str) and not any("--pixel-range" in other for other in others)
        if others and not is_usual:
            ways = " or ".join([first, *others])
            raise InputError(f"The data does not settle {_ASPECTS[name]}. Give {ways}.{table}")
        if others:
            yield f"{_ASPECTS[name]}: {first} is taken, but the data does not rule out {some_of(others)}"


def unclear_classes(guesses: np.ndarray, labels: np.ndarray, order: np.ndarray) -> list[int]:
    """Labels that could as well swap their outputs: too few images show otherwise."""
    present = np.unique(labels)
    answers = np.array([np.bincount(guesses[labels == label], minlength=len(order)) for label in present])
    counts = answers[:, order[present]]
    own = np.diag(counts)
    is_open = (own[:, None] + own <= counts + counts.T) & ~np.eye(len(present), dtype=bool)
    return present[is_open.any(1)].tolist()


def _scored(outputs: np.ndarray, targets: np.ndarray, is_regression: bool) -> _Result:
    outputs = np.nan_to_num(outputs.astype(np.float64), nan=0.0, posinf=1e30, neginf=-1e30)
    if is_regression:
        return _Result(outputs, targets, np.abs(outputs[:, 0] - targets), None, None)
    guesses, count = outputs.argmax(1), outputs.shape[1]
    order = better_order(guesses, targets, count)
    order = np.arange(count) if order is None else order
    losses = min((_losses(outputs * sharpness, order[targets]) for sharpness in _SHARPNESS), key=np.mean)
    return _Result(outputs, targets, losses, guesses == order[targets], order)


def _losses(logits: np.ndarray, right: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    surprise = np.log(np.exp(shifted).sum(1, keepdims=True)) - shifted
    return np.minimum(surprise[np.arange(len(right)), right] + _DOUBT * surprise.mean(1), _WORST_LOSS)


def _in_errors(differences: np.ndarray) -> float:
    """How many standard errors their mean lies above zero. A few images are never sure."""
    return float(differences.sum() / (math.sqrt(np.square(differences).sum()) or 1))


def _is_informative(result: _Result) -> bool:
    targets = result.targets
    if result.hits is None:
        return _in_errors(np.abs(targets - np.median(targets)) - result.losses) > _SURE
    chance = np.bincount(targets).max() / len(targets)
    return bool(result.hits.mean() - chance > _SURE * math.sqrt(chance * (1 - chance) / len(targets)) > 0)


def _findings(
    results: dict[Preparation, _Result],
    chosen: Preparation | None,
    standing: Container[Preparation],
    choices: Mapping[str, Sequence[Any]],
) -> tuple[Finding, ...]:
    def finding(preparation: Preparation, result: _Result) -> Finding:
        options = " ".join(preparation.option(name) for name in choices if len(choices[name]) > 1 or name == "pixels")
        verdict = "chosen" if preparation == chosen else "possible" if preparation in standing else "ruled out"
        accuracy = None if result.hits is None else float(result.hits.mean())
        return Finding(options, len(result.losses), accuracy, float(result.losses.mean()), verdict)

    findings = (finding(*each) for each in results.items())
    return tuple(sorted(findings, key=lambda each: (each.verdict, -each.images, each.loss))[:_MOST_SHOWN])


def evidence_table(findings: Sequence[Finding]) -> str:
    """Each line starts with its line break, so that the table can follow a message."""
    width, table = max((len(each.options) for each in findings), default=0), ""
    for each in findings:
        score = f"error {each.loss:.4g}"
        if each.accuracy is not None:
            score = f"{each.accuracy:6.1%} right, loss {each.loss:.3f}"
        table += f"\n  {each.options:{width}}  {score} on {each.images:,} images: {each.verdict}"
    return table
