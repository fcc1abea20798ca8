"""Tells folders that are splits from folders that are classes."""

import re

from torchcorn.packing.entries import SPLIT_SPELLINGS

_SPLIT_WORDS = {**SPLIT_SPELLINGS, "dev": "validation", **dict.fromkeys(("eval", "evaluation", "holdout"), "test")}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)})(?:data)?(?:set|images|imgs)?s?(?![a-z])")


def split_called(folder: str) -> str | None:
    """The split that a name speaks of, as test, training_set, seg_train, TestData and val2017 do."""
    words = {_SPLIT_WORDS[word] for word in _SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower())}
    return words.pop() if len(words) == 1 else None


def find_split_folders(paths: list[list[str]]) -> tuple[int, dict[str, str]]:
    """How deep the split folders lie, above the classes or inside each, and the split that each holds."""

    def among(names: set[str]) -> tuple[dict[str, str], bool]:
        splits = {name: split for name in names if (split := split_called(name))}
        return splits, "train" in splits.values() and len(set(splits.values())) > 1

    tops, parents = {path[0] for path in paths if path}, {path[0] for path in paths if len(path) > 1}
    plain = {name for name in tops if name.lower() in SPLIT_SPELLINGS}
    # Beside other folders, train may be a class. So may freight_train and test_tube, unless they hold folders.
    splits, has_both = among(tops)
    if splits and len(splits) == len(tops) and (has_both or plain == tops or (len(tops) == 1 and parents)):
        return 0, splits
    splits, has_both = among(plain | parents)
    if has_both:
        return 0, splits
    inner = {path[1] if len(path) > 1 else "" for path in paths}
    splits, has_both = among(inner)
    return (1, splits) if has_both and len(splits) == len(inner) else (0, {})
