"""Identical files: kept in one split where the split is ours, and counted where it is not."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from resnet.common.base import parallel
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets.folders.listing import Listing
from resnet.datasets.splits import grouping
from resnet.datasets.splits.splitting import stratified_split
from resnet.images import reading

Digests = Mapping[str, Mapping[str, int]]  # By split, and by path.
_HEAD_BYTES, _REQUESTS_AT_ONCE, _FEWEST_TO_TELL = 8192, 16, 6


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def _alike(paths: Iterable[str], keys: Iterable[Hashable]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for path, key in zip(paths, keys, strict=True):
        groups[key].append(path)
    return [group for group in groups.values() if len(group) > 1]


def _groups(listing: Listing, paths: list[str]) -> list[list[str]]:
    """Only files of one size are opened, and only those that also begin alike are read through."""

    def content(limit: int, path: str) -> Hashable:
        try:
            return listing.stats[path].size, hash(files.read_bytes(files.join(listing.root, path), limit))
        except OSError:
            return path

    def each(function: Callable[[str], Hashable]) -> Iterable[Hashable]:
        is_remote = files.is_remote(listing.root)
        return parallel.ordered_map(function, paths, _REQUESTS_AT_ONCE) if is_remote else map(function, paths)

    groups = _alike(paths, (listing.stats[path].size for path in paths))
    for limit in (_HEAD_BYTES, -1):
        paths = [path for group in groups for path in group if 0 < listing.stats[path].size <= reading.MAX_FILE_BYTES]
        groups = _alike(paths, each(lambda path, limit=limit: content(limit, path)))  # type: ignore[misc]
    return groups


def together(listing: Listing) -> Listing:
    """Where copies fell into different splits, splits again with one of each, and lets the others follow it."""
    if listing.hints.is_first_version or len(made := [name for name in listing.made if name in listing.splits]) < 2:
        return listing
    places = {path: name for name in made for path in listing.splits[name]}
    groups = _groups(listing, list(places))
    if all(len({places[path] for path in group}) == 1 for group in groups):
        return listing
    labels = {path: listing.splits[name][path] for path, name in places.items()}
    if not grouping.is_plain(labels, listing.groups):
        anew = grouping.split(labels, listing.rule, grouping.merged(listing.groups, groups))
        return with_splits(listing, {**listing.splits, **{name: anew[name] for name in made}})
    leader = {path: min(group) for group in groups for path in group}
    leaders = stratified_split({p: label for p, label in labels.items() if leader.get(p, p) == p}, listing.rule)
    moved = {path: name for name, images in leaders.items() for path in images}
    moved = {path: moved[leader.get(path, path)] for path in places}
    # A class of nothing but one image's copies would lose a split. It stays as it was, and the copies are counted.
    had, has = ({(labels[path], name) for path, name in one.items() if name != "test"} for one in (places, moved))
    stays = {label for label, name in had - has if name == "train" or name not in {name for _, name in has}}
    splits: dict[str, dict[str, str]] = {
        name: {} if name in made else dict(one) for name, one in listing.splits.items()
    }
    for path, label in labels.items():
        splits.setdefault((places if label in stays else moved)[path], {})[path] = label
    return with_splits(listing, splits)


def in_folds(listing: Listing) -> Listing:
    """Deals all that is not for the test into folds."""
    test = {name: images for name, images in listing.splits.items() if name == "test"}
    pool = {path: label for name, one in listing.splits.items() if name not in test for path, label in one.items()}
    groups = grouping.merged(listing.groups, _groups(listing, list(pool)))
    return with_splits(listing, grouping.folds(pool, listing.rule, groups) | test)


def with_splits(listing: Listing, splits: Mapping[str, dict[str, str]]) -> Listing:
    regrouped = dataclasses.replace(listing, splits={name: images for name, images in splits.items() if images})
    vars(regrouped)["stats"] = listing.stats
    return regrouped


def _refuse_a_class_of_everything(listing: Listing, classes: Mapping[int, set[str]]) -> None:
    shared = collections.Counter(label for labels in classes.values() if len(labels) > 1 for label in labels)
    if len(listing.class_names) < 3 or not shared or listing.hints.allow_odd_classes or listing.hints.is_first_version:
        return
    [(label, count)] = shared.most_common(1)
    if count >= max(0.9 * sum(labels != {label} for labels in classes.values()), _FEWEST_TO_TELL):
        raise UserError(
            f"The class {label} of {listing.root} holds the whole set again: {count:,} of its images are also in other "
            "classes. Move that folder out, or give it alone. If that is meant, pass --allow_odd_classes."
        )


def warnings(listing: Listing, digests: Digests) -> list[str]:
    """Of the images that were converted."""
    found, classes = [], collections.defaultdict(set)
    training = [name for name in digests if name.startswith(("train", grouping.FOLD))]
    trained = {value: path for name in training for path, value in digests[name].items()}
    for split, values in digests.items():
        for path, value in values.items():
            classes[value].add(listing.splits[split][path])
        if split not in training and (copies := [path for path, value in values.items() if value in trained]):
            found.append(
                f"{len(copies):,} of the {len(values):,} {split} images are copies of training images, as {copies[0]} "
                f"is of {trained[values[copies[0]]]}. The {split} score will be too high."
            )
    _refuse_a_class_of_everything(listing, classes)
    if torn := [path for values in digests.values() for path, value in values.items() if len(classes[value]) > 1]:
        found.append(f"{len(torn):,} images are identical to one of another class, {torn[0]} among them.")
    return found


def identity(values: Mapping[str, int], labels: Mapping[str, str]) -> str:
    """Of a split's pictures and their classes, whatever the files are called and wherever they lie."""
    of_label = {label: digest(label.encode(errors="replace")) for label in set(labels.values())}
    pairs = np.array([value ^ of_label[labels[path]] for path, value in values.items()], "<u8")
    return f"images:{digest(np.sort(pairs).tobytes()):016x}"
