"""Orders and splits labelled images, alike on every machine."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable

from resnet.common.base.errors import UserError
from resnet.datasets.labels.values import Labelled, Splits


@dataclasses.dataclass(frozen=True)
class SplitRule:
    """`validation` and `test` are fractions of the images."""

    validation: float = 0.1
    test: float = 0.1
    seed: int = 0
    folds: int = 0


def shuffled(paths: Iterable[str], seed: object) -> list[str]:
    """Orders paths by a hash, so that adding a file leaves the order of the others as it was."""
    return sorted(paths, key=lambda path: hashlib.blake2b(f"{seed}/{path}".encode(errors="replace")).digest())


def stratified_split(images: Labelled, rule: SplitRule) -> Splits:
    """Splits each class alike. A small class gives one image to training first, then to validation, then to test."""
    if rule.validation + rule.test >= 1:
        raise UserError("validation_split and test_split together must be below 1.")
    paths_by_label = collections.defaultdict(list)
    for path, label in images.items():
        paths_by_label[label].append(path)
    splits: Splits = {"train": {}, "validation": {}, "test": {}}
    for label, paths in paths_by_label.items():
        remaining = shuffled(paths, rule.seed)
        for split, fraction in (("validation", rule.validation), ("test", rule.test)):
            wanted = max(round(fraction * len(paths)), 1) if fraction else 0
            count = min(wanted, len(remaining) - 1)
            splits[split] |= dict.fromkeys(remaining[:count], label)
            # Held-out images come from opposite ends, so changing one fraction does not move the other split.
            remaining = remaining[count:][::-1]
        splits["train"] |= dict.fromkeys(remaining, label)
    return splits
