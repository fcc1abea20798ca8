"""Seeded splits that keep each class's share, and never divide a group."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from torchcorn.errors import InputError
from torchcorn.spelling import option

MANY_CLASSES = 20  # beyond this, thinly filled classes are taken for points on a scale

Labels = Sequence[int] | Sequence[float] | np.ndarray
Groups = Sequence[Hashable] | np.ndarray


def hold_out(
    labels: Labels,
    fraction: float,
    seed: int,
    groups: Groups | None = None,
    *,
    on_a_scale: bool | None = None,
    held: np.ndarray | None = None,
    kept: np.ndarray | None = None,
) -> np.ndarray:
    """A boolean mask of the images to hold out: `fraction` of each class, as nearly as whole groups allow.

    Every class keeps an image, and gives one if it can. Where classes are too thin for that, as with measured
    values, the choice is spread evenly over the sorted labels instead; `on_a_scale` forces either way.
    The groups of images that are already `held` out, or must be `kept`, stay so, and the others make up the share.
    """
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction to hold out must be at least 0 and below 1, not {fraction}.")
    if fraction == 0 or len(labels) == 0:
        return np.zeros(len(labels), bool)
    classes = np.unique(labels, return_inverse=True)[1]
    members = _number_groups(groups, len(classes))
    if on_a_scale is None:
        on_a_scale = classes_are_thin(classes, fraction, members)
    choose = _choose_along_scale if on_a_scale else _choose_per_class
    chosen, free = np.zeros(members.max() + 1, bool), np.ones(members.max() + 1, bool)
    for mask, side in ((held, True), (kept, False)):
        if mask is not None:
            chosen[members[mask]], free[members[mask]] = side, False
    choose(classes, members, fraction, random_stream(seed), chosen, free)
    return chosen[members]


def classes_are_thin(labels: Labels, fraction: float, groups: Groups | None = None) -> bool:
    """Whether the usual class has too few groups to give `fraction` of them."""
    classes = np.unique(labels, return_inverse=True)[1]
    pairs = np.unique(classes * len(classes) + _number_groups(groups, len(classes)))
    counts = np.bincount(pairs // len(classes))
    usual = float(np.median(counts))
    return usual < 1.5 or (len(counts) > MANY_CLASSES and usual * fraction < 1)


def group_keys(names: Iterable[str], pattern: str) -> list[str]:
    """Each file's group: what `pattern` finds in its name, or its parentheses do. With a `/`, it searches the path."""
    try:
        expression = re.compile(pattern, re.S)
    except re.error as error:
        raise InputError(f"{option('group', pattern)} is not a regular expression: {error}.") from error
    whole_path = "/" in re.sub(r"\[\^.*?\]", "", pattern)
    keys = []
    for name in names:
        match = expression.search(name if whole_path else name.rpartition("/")[2])
        parts = [part for part in match.groups() or [match[0]] if part] if match else []
        if not parts:
            raise InputError(
                f"{option('group', pattern)} finds nothing in {name}. It must find the sample in every name, "
                "as ^[^_]+ finds a10 in a10_3.jpg."
            )
        keys.append("/".join(parts))
    return keys


def merge_groups(first: Groups, second: Groups) -> np.ndarray:
    """Group numbers under which images stay together if either grouping links them, directly or through others."""
    members = _number_groups(first, len(first)).tolist()
    parents = list(range(len(members)))

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    seen: dict[Hashable, int] = {}
    for group, key in zip(members, second, strict=True):
        parents[root(group)] = root(seen.setdefault(key, group))
    return np.array([root(group) for group in members])


def random_stream(seed: int) -> np.random.RandomState:
    """NumPy's older generator, because only its stream is promised to stay the same in later versions."""
    return np.random.RandomState(seed % 2**32)


def _number_groups(groups: Groups | None, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count)
    numbers: dict[Hashable, int] = {}
    keys = groups.tolist() if isinstance(groups, np.ndarray) else groups
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _choose_per_class(
    classes: np.ndarray,
    members: np.ndarray,
    fraction: float,
    random: np.random.RandomState,
    chosen: np.ndarray,
    free: np.ndarray,
) -> None:
    """Go through the groups in random order, taking each that brings its classes nearer to their targets."""
    contents: list[list[tuple[int, int]]] = [[] for _ in range(members.max() + 1)]
    for (group, label), count in Counter(zip(members.tolist(), classes.tolist(), strict=True)).items():
        contents[group].append((label, count))
    sizes = np.bincount(classes).tolist()
    targets = [max(1, round(size * fraction)) for size in sizes]
    held = np.bincount(classes[chosen[members]], minlength=len(sizes)).tolist()

    def take_unless_a_class_empties(group: int) -> None:
        if all(held[label] + count < sizes[label] for label, count in contents[group]):
            chosen[group] = True
            for label, count in contents[group]:
                held[label] += count

    order = [group for group in random.permutation(len(contents)).tolist() if free[group]]
    for group in order:
        # The change in the squared distances to the targets, each divided by its class's size.
        if sum(n * (n + 2 * (held[label] - targets[label])) / sizes[label] for label, n in contents[group]) < 0:
            take_unless_a_class_empties(group)
    if 0 in held:
        for group in sorted(order, key=lambda group: sum(count for _, count in contents[group])):
            if any(held[label] == 0 for label, _ in contents[group]):
                take_unless_a_class_empties(group)


def _choose_along_scale(
    classes: np.ndarray,
    members: np.ndarray,
    fraction: float,
    random: np.random.RandomState,
    chosen: np.ndarray,
    free: np.ndarray,
) -> None:
    """Sort the free groups by their mean label, cut that list into equal runs, and take one group from each run."""
    wanted = min(max(1, round(len(free) * fraction)), len(free) - 1) - int(chosen.sum())
    means = (np.bincount(members, classes) / np.bincount(members))[free]
    if (runs := min(wanted, len(means))) > 0:
        order = np.flatnonzero(free)[np.lexsort((random.permutation(len(means)), means))]
        edges = np.arange(runs + 1) * len(means) // runs
        chosen[order[edges[:-1] + (random.random_sample(runs) * np.diff(edges)).astype(np.int64)]] = True
