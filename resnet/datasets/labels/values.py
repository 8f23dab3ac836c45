"""An image's label as a value: the name of its one class, a tuple of its tags, or its numbers."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Tags = tuple[str, ...]  # Sorted, with each name once. It is empty for an image that has no tag.


@dataclasses.dataclass(frozen=True)
class Numbers:
    """`names` are those of their columns, which take the place of the classes."""

    names: tuple[str, ...]
    values: tuple[float, ...]


Label = str | Tags | Numbers
Labelled = dict[str, Label]  # From an image's path, relative to the root, to its label.
Splits = dict[str, Labelled]  # By the split's name.
UNSPLIT = ""  # In place of a split's name, for images that are in none.


def as_tags(names: Iterable[str]) -> Tags:
    return tuple(sorted({name for name in names if name}))


def is_single_class(label: Label) -> bool:
    return isinstance(label, str)


def classes_of(label: Label) -> tuple[str, ...]:
    if isinstance(label, Numbers):
        return label.names
    return (label,) if isinstance(label, str) else label


def classes_in(images: Labelled) -> set[str]:
    return {name for label in set(images.values()) for name in classes_of(label)}


def as_text(label: Label) -> str:
    """Returns the label as people read it, in records and messages."""
    if isinstance(label, Numbers):
        return "; ".join(map(repr, label.values))
    return "; ".join(classes_of(label))


def stable_spelling(label: Label) -> str:
    """Returns the text by which a label is hashed and sorted.

    Model folders and manifests store those hashes, and records number their sets of tags in that order. So this must
    never change.
    """
    if isinstance(label, str):
        return label
    if isinstance(label, Numbers):
        return "\x1e" + as_text(label)
    return "\x1f" + "\x1f".join(label)


class Numbering(NamedTuple):
    """`tag_sets` has the class ids that each number stands for. It is empty where a number is itself a class id.

    For labels that are numbers, `value_rows` has them in place of that.
    """

    numbers: Mapping[Label, int]
    tag_sets: tuple[tuple[int, ...], ...] = ()
    value_rows: tuple[tuple[float, ...], ...] = ()


def number_labels(labels: Collection[Label], class_names: Sequence[str]) -> Numbering:
    """A record has one number for its label: that of its class, or its place among the different `labels`."""
    measured = sorted((label for label in labels if isinstance(label, Numbers)), key=stable_spelling)
    if measured:
        places: dict[Label, int] = {label: place for place, label in enumerate(measured)}
        return Numbering(places, value_rows=tuple(label.values for label in measured))
    class_ids: dict[Label, int] = {name: index for index, name in enumerate(class_names)}
    if all(map(is_single_class, labels)):
        return Numbering(class_ids, tag_sets=())
    numbers = {}
    tag_sets = []
    for number, label in enumerate(sorted(labels, key=stable_spelling)):
        numbers[label] = number
        tag_sets.append(tuple(class_ids[tag] for tag in classes_of(label)))
    return Numbering(numbers, tuple(tag_sets))


def statistics(
    value_rows: Sequence[Sequence[float]], numbers: Sequence[int]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each column's mean and standard deviation over the rows with these numbers; or nothing without any."""
    if not (value_rows and numbers):
        return (), ()
    rows = np.array(value_rows)[list(numbers)]
    deviations = np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1.0)
    return tuple(rows.mean(0).tolist()), tuple(deviations.tolist())
