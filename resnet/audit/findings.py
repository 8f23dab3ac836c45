"""Turns the features of a labelled set into a list of what is probably wrong with it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from resnet.audit import copies, labels, neighbours
from resnet.tasks.classification import Classification

LABEL = "label"
DUPLICATE = "duplicate"
LEAK = "leak"
OUTLIER = "outlier"
_SPLITS_KEPT_FIRST = ("test", "validation", "train")
_NEIGHBOURS = 10
_NEIGHBOURS_FOR_OUTLIERS = 5
_MIN_IMAGES_FOR_OUTLIERS = 20
# An outlier's distance from its neighbours exceeds all three: a multiple of the median distance, the median by so many
# deviations, and a distance at which any images look alike.
_OUTLIER_RATIO = 1.5
_OUTLIER_DEVIATIONS = 3.5
_MIN_OUTLIER_DISTANCE = 0.03
_MAD_TO_DEVIATION = 1.4826  # For a normal distribution.


@dataclasses.dataclass(frozen=True)
class Images:
    """A row for each. `digests` are of the encoded images, and `sizes` their bytes."""

    names: Sequence[str]
    splits: Sequence[str]
    classes: Sequence[tuple[int, ...]]
    digests: Sequence[int]
    sizes: Sequence[int]
    features: np.ndarray
    thumbnails: np.ndarray


@dataclasses.dataclass(frozen=True)
class Finding:
    """`image` and `other` are rows of Images. Without a `suggested` label, the remedy is to drop the image."""

    image: int
    issue: str
    score: float
    suggested: tuple[int, ...] | None = None
    other: int | None = None


@dataclasses.dataclass(frozen=True)
class Audit:
    """`agreement` is the share of the labels that the other images predict."""

    findings: list[Finding]
    agreement: float


class _Suggestion(NamedTuple):
    """The likeliest label of an image, and from 0 to 1 how doubtful its given one is."""

    classes: tuple[int, ...]
    doubt: float


def _suggestions(images: Images, leaders: np.ndarray, task: Classification, classes: int) -> list[_Suggestion]:
    """Returns one for each image. Copies with one label count once, or each would vouch for the other."""
    keys = list(zip(leaders.tolist(), images.classes, strict=True))
    row_by_key = {key: row for row, key in enumerate(keys)}
    rows = list(row_by_key.values())
    given = task.labels([images.classes[row] for row in rows], classes)
    blocks = labels.probabilities(images.features[rows], given, task, classes)
    by_key = {}
    for key, label, probabilities in zip(row_by_key, given, itertools.chain.from_iterable(blocks), strict=True):
        likeliest, doubt = task.suggest_label(label, probabilities)
        by_key[key] = _Suggestion(likeliest, doubt)
    return [by_key[key] for key in keys]


def _wrong_labels(images: Images, suggestions: Sequence[_Suggestion]) -> Iterator[Finding]:
    for row, suggestion in enumerate(suggestions):
        if suggestion.classes != images.classes[row]:
            yield Finding(row, LABEL, suggestion.doubt, suggested=suggestion.classes)


def _copies(images: Images, groups: copies.Groups, suggestions: Sequence[_Suggestion]) -> Iterator[Finding]:
    """Yields all of each group but one, which stays: in the split that is scored, with the likelier label, largest."""

    def priority(row: int) -> tuple[int, float, int]:
        return _SPLITS_KEPT_FIRST.index(images.splits[row]), suggestions[row].doubt, -images.sizes[row]

    for group in groups.members():
        kept = min(group, key=priority)
        for row in group:
            if row == kept:
                continue
            issue = DUPLICATE if images.splits[row] == images.splits[kept] else LEAK
            score = 1.0 if images.digests[row] == images.digests[kept] else groups.score(row)
            yield Finding(row, issue, score, other=kept)


def _outliers(nearest: np.ndarray, cosines: np.ndarray, leaders: np.ndarray) -> Iterator[Finding]:
    """Yields the images that are far from their nearest others. An image's own copies do not count as those."""
    if len(nearest) < _MIN_IMAGES_FOR_OUTLIERS:
        return
    is_no_copy = leaders[nearest] != leaders[:, None]
    counted = is_no_copy & (is_no_copy.cumsum(1) <= _NEIGHBOURS_FOR_OUTLIERS)
    distances = ((1 - cosines) * counted).sum(1) / np.maximum(counted.sum(1), 1)
    median = float(np.median(distances))
    deviation = _MAD_TO_DEVIATION * float(np.median(np.abs(distances - median)))
    threshold = max(_OUTLIER_RATIO * median, median + _OUTLIER_DEVIATIONS * deviation, _MIN_OUTLIER_DISTANCE)
    for row in np.flatnonzero(distances > threshold).tolist():
        yield Finding(row, OUTLIER, 1 - median / float(distances[row]))


def audit(images: Images, task: Classification, classes: int) -> Audit:
    """Returns the findings, the worst first. It normalises the features in place."""
    neighbours.to_unit_length(images.features)
    # Outliers are sought before centring, which hides out-of-distribution images.
    uncentred_nearest, uncentred_cosines = neighbours.nearest(images.features, _NEIGHBOURS)
    neighbours.standardise(images.features)
    nearest, cosines = neighbours.nearest(images.features, _NEIGHBOURS)

    groups = copies.grouped(images.digests, images.thumbnails, nearest, cosines)
    leaders = np.array([groups.leader(row) for row in range(len(nearest))])
    suggestions = _suggestions(images, leaders, task, classes)

    wrong_labels = list(_wrong_labels(images, suggestions))
    findings = [
        *wrong_labels,
        *_copies(images, groups, suggestions),
        *_outliers(uncentred_nearest, uncentred_cosines, leaders),
    ]
    findings.sort(key=lambda finding: (-finding.score, images.names[finding.image]))
    return Audit(findings, agreement=1 - len(wrong_labels) / len(suggestions))
