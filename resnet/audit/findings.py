"""Turns the features of a labelled set into a list of what is probably wrong with it."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from resnet.audit import copies, labels, neighbours
from resnet.tasks.task import Task

LABEL, DUPLICATE, LEAK, OUTLIER = "label", "duplicate", "leak", "outlier"
_KEPT_FIRST = ("test", "validation", "train")
_NEIGHBOURS, _FOR_FAMILIARITY, _FEWEST_FOR_OUTLIERS = 10, 5, 20
_OUTLYING_DISTANCE, _OUTLYING_SPREADS, _NEAR = 1.5, 3.5, 0.03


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


def _doubts(images: Images, rows: list[int], task: Task, classes: int) -> Iterator[tuple[tuple[int, ...], float]]:
    """For each row, the likeliest label, and its share against the given one."""
    given = task.labels([images.classes[row] for row in rows], classes)
    found = (one for block in labels.probabilities(images.features[rows], given, task, classes) for one in block)
    for label, shares in zip(given, found, strict=True):
        yield task.suggest_label(label, shares)


def _copies(images: Images, groups: copies.Groups, doubts: Sequence[float]) -> Iterator[Finding]:
    """One of each group stays: in the split that is scored, with the likelier label, and the largest."""
    for group in groups.members():
        kept = min(group, key=lambda at: (_KEPT_FIRST.index(images.splits[at]), doubts[at], -images.sizes[at]))
        for at in sorted(set(group) - {kept}):
            issue = DUPLICATE if images.splits[at] == images.splits[kept] else LEAK
            yield Finding(
                at, issue, 1.0 if images.digests[at] == images.digests[kept] else groups.score(at), other=kept
            )


def _outliers(places: np.ndarray, cosines: np.ndarray, leaders: np.ndarray) -> Iterator[Finding]:
    """Its own copies do not make an image familiar."""
    if len(places) < _FEWEST_FOR_OUTLIERS:
        return
    others = leaders[places] != leaders[:, None]
    counted = others & (others.cumsum(1) <= _FOR_FAMILIARITY)
    distances = ((1 - cosines) * counted).sum(1) / np.maximum(counted.sum(1), 1)
    usual = float(np.median(distances))
    spread = 1.4826 * float(np.median(np.abs(distances - usual)))
    for at in np.flatnonzero(distances > max(_OUTLYING_DISTANCE * usual, usual + _OUTLYING_SPREADS * spread, _NEAR)):
        yield Finding(int(at), OUTLIER, 1 - usual / float(distances[at]))


def audit(images: Images, task: Task, classes: int) -> Audit:
    """The worst come first. It normalises the features in place."""
    neighbours.to_unit_length(images.features)
    plain = neighbours.nearest(images.features, _NEIGHBOURS)  # Before centring, which hides strangers.
    neighbours.standardise(images.features)
    places, cosines = neighbours.nearest(images.features, _NEIGHBOURS)
    groups = copies.grouped(images.digests, images.thumbnails, places, cosines)
    leaders = np.array([groups.leader(at) for at in range(len(places))])
    # Copies with one label count once, or each would vouch for the other.
    keys = list(zip(leaders.tolist(), images.classes, strict=True))
    judged = {key: at for at, key in enumerate(keys)}
    verdicts = dict(zip(judged, _doubts(images, list(judged.values()), task, classes), strict=True))
    wrong = [
        Finding(at, LABEL, doubt, likeliest)
        for at, (likeliest, doubt) in enumerate(map(verdicts.__getitem__, keys))
        if likeliest != images.classes[at]
    ]
    found = [*wrong, *_copies(images, groups, [verdicts[key][1] for key in keys]), *_outliers(*plain, leaders)]
    return Audit(sorted(found, key=lambda one: (-one.score, images.names[one.image])), 1 - len(wrong) / len(keys))
