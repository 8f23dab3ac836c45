"""An image's label as a value: the name of its one class, or a tuple of its tags."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

Tags = tuple[str, ...]  # Sorted, with each name once. It is empty for an image that has no tag.
Label = str | Tags
Labelled = dict[str, Label]  # From an image's path, relative to the root, to its label.
Splits = dict[str, Labelled]  # By the split's name.
UNSPLIT = ""  # In place of a split's name, for images that are in none.


def as_tags(names: Iterable[str]) -> Tags:
    return tuple(sorted({name for name in names if name}))


def is_single_class(label: Label) -> bool:
    return isinstance(label, str)


def classes_of(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def classes_in(images: Labelled) -> set[str]:
    return {name for label in set(images.values()) for name in classes_of(label)}


def as_text(label: Label) -> str:
    """Returns the label as people read it, in records and messages."""
    return "; ".join(classes_of(label))


def stable_spelling(label: Label) -> str:
    """Returns the text by which a label is hashed and sorted.

    Model folders and manifests store those hashes, and records number their sets of tags in that order. So this must
    never change.
    """
    if isinstance(label, str):
        return label
    return "\x1f" + "\x1f".join(label)


class Numbering(NamedTuple):
    """`tag_sets` has the class ids that each number stands for. It is empty where a number is itself a class id."""

    numbers: Mapping[Label, int]
    tag_sets: tuple[tuple[int, ...], ...]


def number_labels(labels: Collection[Label], class_names: Sequence[str]) -> Numbering:
    """A record has one number for its label: that of its class, or of its set of tags among the sets in `labels`."""
    class_ids: dict[Label, int] = {name: index for index, name in enumerate(class_names)}
    if all(map(is_single_class, labels)):
        return Numbering(class_ids, tag_sets=())
    numbers = {}
    tag_sets = []
    for number, label in enumerate(sorted(labels, key=stable_spelling)):
        numbers[label] = number
        tag_sets.append(tuple(class_ids[tag] for tag in classes_of(label)))
    return Numbering(numbers, tuple(tag_sets))
