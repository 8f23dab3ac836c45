"""Splits and folds that keep each group of images whole, and give every class its share of each part."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from resnet.common.base.disjoint_sets import DisjointSets
from resnet.common.base.errors import UserError
from resnet.datasets.labels import values
from resnet.datasets.labels.values import Labelled, Splits
from resnet.datasets.splits import splitting
from resnet.datasets.splits.splitting import SplitRule

Groups = Mapping[str, str]  # From an image's path to its group. One that is not there is a group by itself.
_FOLD = "fold"
_NO_CLASS = ""  # Images without a tag are spread as if they were a class.


def fold_name(number: int) -> str:
    """Returns the name of the converted split for a fold. They count from 1."""
    return f"{_FOLD}{number}"


def fold_names(count: int) -> list[str]:
    return [fold_name(number) for number in range(1, count + 1)]


def is_fold(split: str) -> bool:
    return split.startswith(_FOLD)


def _group_of(path: str, groups: Groups) -> str:
    return groups.get(path, f"/{path}")


def merged(groups: Groups, inseparable: Iterable[Sequence[str]]) -> dict[str, str]:
    """Returns the groups after joining those of the images in each of `inseparable`."""
    sets: DisjointSets[str] = DisjointSets()
    group_by_path = dict(groups)
    for paths in inseparable:
        for path in paths:
            group_by_path[path] = _group_of(path, groups)
        first, *others = sorted({sets.leader(group_by_path[path]) for path in paths})
        for other in others:
            sets.join(other, first)
    return {path: sets.leader(group) for path, group in group_by_path.items()}


def _class_counts(images: Labelled, paths: Iterable[str]) -> collections.Counter[str]:
    return collections.Counter(name for path in paths for name in values.classes_of(images[path]) or [_NO_CLASS])


def _apportion(images: Labelled, groups: Groups, fractions: Mapping[str, float], seed: int) -> Splits:
    """Gives each group to the part that is furthest behind in its classes: large groups and rare classes first."""
    members = collections.defaultdict(list)
    for path in images:
        members[_group_of(path, groups)].append(path)
    if len(members) < len(fractions):
        what = "groups" if len(members) < len(images) else "images"
        raise UserError(
            f"{len(members):,} {what} are too few for {len(fractions)} parts ({', '.join(fractions)}). "
            "See --group_column, --num_folds and --test_split."
        )
    totals = _class_counts(images, images)
    group_counts = {group: _class_counts(images, paths) for group, paths in members.items()}
    part_counts = {part: collections.Counter[str]() for part in fractions}
    part_sizes = collections.Counter[str]()
    groups_by_part: dict[str, list[str]] = {part: [] for part in fractions}

    def priority(group: str) -> tuple[int, int]:
        size_of_rarest_class = min(totals[name] for name in group_counts[group])
        return -len(members[group]), size_of_rarest_class

    def fullness(part: str, group: str) -> tuple[float, float]:
        """Returns how full the part is in the group's classes and, to break a tie, in all."""
        in_classes = sum(
            count / totals[name] ** 2 * (part_counts[part][name] + count / 2)
            for name, count in group_counts[group].items()
        )
        return in_classes / fractions[part], part_sizes[part] / fractions[part]

    for group in sorted(splitting.shuffled(members, seed), key=priority):
        emptiest = min(fractions, key=lambda part: fullness(part, group))
        part_counts[emptiest].update(group_counts[group])
        part_sizes[emptiest] += len(members[group])
        groups_by_part[emptiest].append(group)
    for part_groups in groups_by_part.values():
        if not part_groups:
            longest = max(groups_by_part.values(), key=len)
            part_groups.append(longest.pop())

    parts: Splits = {}
    for part, part_groups in groups_by_part.items():
        parts[part] = {path: images[path] for group in part_groups for path in members[group]}
    return parts


def can_stratify(images: Labelled, groups: Groups) -> bool:
    """Whether each image can be placed by itself, by its one class."""
    return not groups and all(map(values.is_single_class, images.values()))


def split(images: Labelled, rule: SplitRule, groups: Groups) -> Splits:
    """Returns train, validation and test. One whose fraction is 0 is empty."""
    fractions = {"train": 1 - rule.validation - rule.test, "validation": rule.validation, "test": rule.test}
    if can_stratify(images, groups) or fractions["train"] <= 0:  # It refuses fractions that leave no training image.
        return splitting.stratified_split(images, rule)
    wanted = {name: fraction for name, fraction in fractions.items() if fraction}
    parts = _apportion(images, groups, wanted, rule.seed)
    return {name: parts.get(name, {}) for name in fractions}


def folds(images: Labelled, rule: SplitRule, groups: Groups) -> Splits:
    return _apportion(images, groups, dict.fromkeys(fold_names(rule.folds), 1.0), rule.seed)


def across_splits(splits: Mapping[str, Labelled], groups: Groups) -> set[str]:
    """Returns the groups that have images in more than one split."""
    split_counts = collections.Counter[str]()
    for images in splits.values():
        split_counts.update({groups[path] for path in images if path in groups})
    return {group for group, count in split_counts.items() if count > 1}
