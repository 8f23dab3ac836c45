"""The expected calibration error (ECE), and temperature scaling, which lowers it (Guo et al., 2017)."""

from collections.abc import Sequence

import msgspec
import numpy as np

from resnet.tasks.classification import Classification
from resnet.tasks.task import Task

_BINS = 10
_BISECTIONS = 16
_HIGHEST_TEMPERATURE = 20.0


class Bin(msgspec.Struct, frozen=True, rename={"confidence": "sureness"}):
    """Answers of about the same confidence: their mean probability, and the share that was right."""

    count: int
    confidence: float
    accuracy: float


def binned(confidence: np.ndarray, is_right: np.ndarray) -> list[Bin]:
    """Returns the points of a reliability diagram. Empty bins are left out."""
    confidence = np.nan_to_num(confidence)
    indices = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts = np.bincount(indices)
    confidence_sums = np.bincount(indices, confidence)
    right_counts = np.bincount(indices, is_right)
    return [
        Bin(int(count), float(confidence_sum / count), float(right / count))
        for count, confidence_sum, right in zip(counts, confidence_sums, right_counts, strict=True)
        if count
    ]


def reliability(task: Task, labels: np.ndarray, probabilities: np.ndarray) -> list[Bin]:
    """Returns the reliability diagram of a set of answers. A task without classes has none."""
    if not isinstance(task, Classification):
        return []
    confidence, is_right = task.confidence_and_outcome(labels, probabilities)
    return binned(confidence, is_right)


def error(bins: Sequence[Bin]) -> float:
    """Returns the ECE: the mean gap between confidence and accuracy."""
    total_gap = sum(bin.count * abs(bin.confidence - bin.accuracy) for bin in bins)
    return total_gap / sum(bin.count for bin in bins)


def temperature(task: Task, labels: np.ndarray, logits: np.ndarray) -> float:
    """Returns the temperature with the least cross-entropy, or 1 for a task without classes.

    As in Platt's scaling, labels are doubted a little: else a few images that are all right would ask for certainty.
    """
    if not isinstance(task, Classification):
        return 1.0
    doubt = 1 / (len(labels) + 2)
    expected = task.expected_logit_sum(labels, logits, doubt)
    low = 1 / _HIGHEST_TEMPERATURE
    high = _HIGHEST_TEMPERATURE
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        # The loss is convex in 1 / temperature, and its slope is the difference of these two sums.
        is_overconfident = (task.probabilities(logits / middle) * logits).sum() > expected
        if is_overconfident:
            low = middle
        else:
            high = middle
    return float(f"{low:.4g}")
