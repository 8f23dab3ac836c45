"""Splits and folds that keep each group of images whole, and give every class or tag its share of each part."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from resnet.common.base.errors import UserError
from resnet.datasets.labels import tags
from resnet.datasets.splits import splitting
from resnet.datasets.splits.splitting import Labelled, SplitRule

Groups = Mapping[str, str]  # From an image's path to its group. One that is not there is a group by itself.
FOLD = "fold"  # With its number from 1, the name of a converted split.


def merged(groups: Groups, alike: Iterable[Sequence[str]]) -> dict[str, str]:
    """Joins the groups of images that must stay together."""
    leaders: dict[str, str] = {}

    def leader(group: str) -> str:
        while group in leaders:
            leaders[group] = leaders.get(leaders[group], leaders[group])
            group = leaders[group]
        return group

    own = dict(groups)
    for paths in alike:
        first, *others = sorted({leader(own.setdefault(path, f"/{path}")) for path in paths})
        leaders |= dict.fromkeys(others, first)
    return {path: leader(group) for path, group in own.items()}


def _apportioned(images: Labelled, groups: Groups, shares: Mapping[str, float], seed: int) -> dict[str, Labelled]:
    """Gives each group to the part that is furthest behind in its classes: rare classes and large groups first."""
    members = collections.defaultdict(list)
    for path in images:
        members[groups.get(path, f"/{path}")].append(path)
    if len(members) < len(shares):
        what = "groups" if len(members) < len(images) else "images"
        raise UserError(
            f"{len(members):,} {what} are too few for {len(shares)} parts ({', '.join(shares)}). "
            "See --group_column, --num_folds and --test_split."
        )
    totals = collections.Counter(tag for label in images.values() for tag in tags.of(label) or [""])
    counts = {
        group: collections.Counter(tag for path in paths for tag in tags.of(images[path]) or [""])
        for group, paths in members.items()
    }
    order = splitting.shuffled(members, seed)
    order.sort(key=lambda group: (-len(members[group]), min(map(totals.__getitem__, counts[group]))))
    held, sizes = {part: collections.Counter[str]() for part in shares}, collections.Counter[str]()
    placed: dict[str, list[str]] = {part: [] for part in shares}

    def fullness(part: str, group: str) -> tuple[float, float]:
        in_classes = sum(n / totals[tag] ** 2 * (held[part][tag] + n / 2) for tag, n in counts[group].items())
        return in_classes / shares[part], sizes[part] / shares[part]

    for group in order:
        part = min(shares, key=lambda part: fullness(part, group))
        held[part].update(counts[group])
        sizes[part] += len(members[group])
        placed[part].append(group)
    for part in (part for part in shares if not placed[part]):
        placed[part].append(max(placed.values(), key=len).pop())
    return {part: {path: images[path] for group in found for path in members[group]} for part, found in placed.items()}


def is_plain(images: Labelled, groups: Groups) -> bool:
    """Whether each image can be placed by itself, by its one class."""
    return not groups and not next(iter(images.values()), "").startswith(tags.MARK)


def split(images: Labelled, rule: SplitRule, groups: Groups) -> dict[str, Labelled]:
    shares = {"train": 1 - rule.validation - rule.test, "validation": rule.validation, "test": rule.test}
    if is_plain(images, groups) or shares["train"] <= 0:
        return splitting.stratified_split(images, rule)
    wanted = {name: share for name, share in shares.items() if share}
    return {name: {} for name in shares} | _apportioned(images, groups, wanted, rule.seed)


def folds(images: Labelled, rule: SplitRule, groups: Groups) -> dict[str, Labelled]:
    return _apportioned(images, groups, {f"{FOLD}{number + 1}": 1.0 for number in range(rule.folds)}, rule.seed)


def across_splits(splits: Mapping[str, Labelled], groups: Groups) -> set[str]:
    found = [{groups[path] for path in images if path in groups} for images in splits.values()]
    return {group for group, count in collections.Counter(g for one in found for g in one).items() if count > 1}
