"""Whether probabilities mean what they say, and the temperature that makes them (Guo et al., 2017)."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from resnet.tasks.kinds import Task

_BINS, _HALVINGS, _WIDEST = 10, 16, 20.0


@dataclasses.dataclass(frozen=True)
class Bin:
    """Of answers that were about as sure: their mean probability, and the share that was right."""

    count: int
    sureness: float
    accuracy: float


def _binned(sureness: np.ndarray, is_right: np.ndarray) -> list[Bin]:
    places = np.minimum((np.nan_to_num(sureness) * _BINS).astype(int), _BINS - 1)
    sums = (np.bincount(places, weights) for weights in (None, np.nan_to_num(sureness), is_right))
    return [
        Bin(int(count), float(sure / count), float(right / count))
        for count, sure, right in zip(*sums, strict=True)
        if count
    ]


def of_answers(examples: np.ndarray) -> list[Bin]:
    """Each row has the class, the predicted class and its probability."""
    return _binned(examples[:, 2], examples[:, 0] == examples[:, 1])


def reliability(task: Task, labels: np.ndarray, probabilities: np.ndarray) -> list[Bin]:
    """Of each image's likeliest class, or of all its tags."""
    if task.has_tags:
        return _binned(probabilities.ravel(), labels.ravel())
    return _binned(probabilities.max(1), probabilities.argmax(1) == labels)


def error(bins: Sequence[Bin]) -> float:
    return sum(one.count * abs(one.sureness - one.accuracy) for one in bins) / sum(one.count for one in bins)


def temperature(task: Task, labels: np.ndarray, logits: np.ndarray) -> float:
    """The one with the least cross-entropy. As in Platt's scaling, labels are doubted a little: else a few images that
    are all right would ask for certainty."""
    doubt, (count, classes) = 1 / (len(labels) + 2), logits.shape
    if task.has_tags:
        expected = ((labels * (1 - 2 * doubt) + doubt) * logits).sum()
    else:
        true = logits[np.arange(count), labels].sum(dtype=float)
        expected = (1 - doubt) * true + doubt * (logits.sum(dtype=float) - true) / (classes - 1)
    low, high = 1 / _WIDEST, _WIDEST
    for _ in range(_HALVINGS):  # The loss is convex in 1 / temperature, and its slope is this difference.
        middle = (low * high) ** 0.5
        is_too_sure = (task.probabilities(logits / middle) * logits).sum() > expected
        low, high = (middle, high) if is_too_sure else (low, middle)
    return float(f"{low:.4g}")


def thresholds_at(thresholds: Sequence[float], temperature: float) -> tuple[float, ...]:
    """Those that give the same tags once the logits are divided by `temperature`."""
    if temperature == 1:
        return tuple(thresholds)
    return tuple(1 / (1 + (max(1 - one, 1e-12) / max(one, 1e-12)) ** (1 / temperature)) for one in thresholds)
