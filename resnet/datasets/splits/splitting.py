"""Orders and splits labelled images, alike on every machine."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Iterable

from resnet.common.base.errors import UserError

SPLIT_NAMES = dict.fromkeys(("train", "training"), "train")
SPLIT_NAMES |= dict.fromkeys(("validation", "valid", "val"), "validation") | dict.fromkeys(("test", "testing"), "test")
Labelled = dict[str, str]  # From an image's path, relative to the root, to its class name.


@dataclasses.dataclass(frozen=True)
class SplitRule:
    validation: float = 0.1
    test: float = 0.1
    seed: int = 0
    folds: int = 0


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", name))], name

    return sorted(set(names), key=key)


def shuffled(paths: Iterable[str], seed: object) -> list[str]:
    """Orders paths by a hash, so that adding a file leaves the order of the others as it was."""
    return sorted(paths, key=lambda path: hashlib.blake2b(f"{seed}/{path}".encode(errors="replace")).digest())


def stratified_split(images: Labelled, rule: SplitRule) -> dict[str, Labelled]:
    """Splits each class alike. A small class gives one image to training first, then to validation, then to test."""
    if rule.validation + rule.test >= 1:
        raise UserError("validation_split and test_split together must be below 1.")
    by_class = collections.defaultdict(list)
    for path, name in images.items():
        by_class[name].append(path)
    splits: dict[str, Labelled] = {"train": {}, "validation": {}, "test": {}}
    for name, paths in by_class.items():
        rest = shuffled(paths, rule.seed)
        # Held-out images come from opposite ends, so changing one share does not move the other split.
        for split, share in (("validation", rule.validation), ("test", rule.test)):
            count = min(max(round(share * len(paths)), 1), len(rest) - 1) if share else 0
            splits[split] |= dict.fromkeys(rest[:count], name)
            rest = rest[count:][::-1]
        splits["train"] |= dict.fromkeys(rest, name)
    return splits
